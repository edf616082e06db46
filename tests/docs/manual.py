"""The README and docs/, read as samples, links and anchors.

A comment on the line above a sample says how to test it. Its parts are divided by semicolons:

    <!-- given: dev, repository; prints: 42 -->   set-ups from givens.py; text that it must print
    <!-- file: pinfold.toml -->                   which loader of loaders.py reads it
    <!-- not run: needs systemd -->               why it is only checked
"""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from markdown_it import MarkdownIt

from tools.reference import NOTICE

ROOT = Path(__file__).parents[2]
PICTURES = "text"
"""The language of a fence that holds a diagram or output, and so is no sample."""
_MARKER = re.compile(r"<!--\s*(.*?)\s*-->\s*", re.S)
_KEYS = ("given", "prints", "file", "not run")


@dataclass(frozen=True)
class Sample:
    page: str
    line: int
    language: str
    text: str
    marker: dict[str, str]

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def givens(self):
        return [name.strip() for name in self.marker.get("given", "").split(",") if name]

    @property
    def code(self):
        """Of a transcript, only what was typed."""
        if self.language != "console":
            return self.text
        return "".join(re.findall(r"^\$ ((?:.*\\\n)*.*\n)", self.text, re.M))


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        self.text = path.read_text()
        self._blocks = MarkdownIt("commonmark").enable("table").parse(self.text)
        self._inline = [part for block in self._blocks for part in block.children or ()]

    def __str__(self):
        return self.name

    @cached_property
    def samples(self):
        found, marker = [], None
        for block in self._blocks:
            if block.type in ("fence", "code_block") and block.info != PICTURES:
                line = block.map[0] + 1
                found.append(Sample(self.name, line, block.info, block.content, marker or {}))
            else:
                assert not marker, f"{self.name}: no sample follows {marker}"
            comment = block.type == "html_block" and _MARKER.fullmatch(block.content)
            marker = comment and comment[0].strip() != NOTICE and self._marker(comment[1])
        return found

    @property
    def links(self):
        targets = (part.attrGet("href") or part.attrGet("src") for part in self._inline)
        return [target for target in targets if target]

    @property
    def spans(self):
        """What is set as code inside the prose and the tables."""
        return [part.content for part in self._inline if part.type == "code_inline"]

    @property
    def anchors(self):
        """As GitHub derives them from headings."""
        slugs = [
            re.sub(r"[^\w\- ]", "", title.content.lower()).replace(" ", "-")
            for opening, title in zip(self._blocks, self._blocks[1:], strict=False)
            if opening.type == "heading_open"
        ]
        repeats = [slugs[:n].count(slug) for n, slug in enumerate(slugs)]
        return {f"{slug}-{n}" if n else slug for slug, n in zip(slugs, repeats, strict=True)}

    def _marker(self, text):
        pairs = [part.partition(":") for part in text.split(";")]
        marker = {key.strip(): value.strip() for key, _, value in pairs}
        assert all(key in _KEYS and marker[key] for key in marker), f"{self.name}: <!-- {text} -->"
        return marker


@cache
def page(path):
    return Page((ROOT / path).resolve())


PAGES = [page(path) for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
SAMPLES = [sample for each in PAGES for sample in each.samples]
