"""These helpers write Markdown that GitHub and MkDocs show alike."""

import inspect
import re
from collections.abc import Iterable, Sequence

_CODE = re.compile(r"(`[^`]*`)")


def prose(text: str | None) -> str:
    """Turn a docstring or a help text into Markdown, in which `*` and `<` stay as they are."""
    paragraphs = inspect.cleandoc(text or "").split("\n\n")
    return "\n\n".join(map(_paragraph, paragraphs))


def _paragraph(text: str) -> str:
    if text.startswith(("    ", "\b")):
        return block(inspect.cleandoc("\n" + text.removeprefix("\b\n")))
    parts = _CODE.split(text)
    parts[::2] = [part.replace("*", r"\*").replace("<", "&lt;") for part in parts[::2]]
    return "".join(parts)


def block(text: str) -> str:
    """Set text as a listing. Its language is `text`, so the tests do not run it as a sample."""
    return f"```text\n{text}\n```"


def code(text: object) -> str:
    """Set text as code in a table. A bar would end the cell, so alternatives are joined by "or"."""
    return " or ".join(f"`{part.strip()}`" for part in str(text).split("|"))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Write a table without its empty columns, or nothing if it has no rows."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    used = [n for n in range(len(headings)) if any(row[n] for row in cells)]
    lines = [headings, ["---"] * len(headings), *cells] if cells else []
    return "\n".join(f"| {' | '.join(line[n] for n in used)} |" for line in lines)
