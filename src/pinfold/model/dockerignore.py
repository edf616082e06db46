"""Matches paths as Docker does for `.dockerignore`, `--exclude` and the sources of `COPY`.

These are not git's rules: every pattern starts at the root, and `!` can bring back a file from a
directory that is left out. Patterns may be hostile, so a match costs at most the two lengths
multiplied, where a plain translation takes years over `*a*a*a*a*a*a*b`.
"""

import functools
import posixpath
import re
from collections.abc import Iterable
from typing import Self

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import bad_line, decode_text

MAX_PATTERNS = 10_000
MAX_PATTERN_LENGTH = 4096

_MAX_READINGS = 4
_MEMBER = r"(\\.|[^\\\]-])(?:-(\\.|[^\\\]-]))?"
_TOKEN = re.compile(rf"\*\*/?|\[\^?+(?:{_MEMBER})++\]|\\.|.", re.DOTALL)


def ignore_file_names(dockerfile: str) -> tuple[str, str]:
    """Return the Dockerfile's own ignore file, and the one that counts if that is absent."""
    return f"{dockerfile}.dockerignore", ".dockerignore"


class DockerIgnore:
    """Says which paths a list of patterns leaves out. Paths are clean, relative and use `/`."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._rules: list[tuple[str, re.Pattern[str], bool]] = []
        self._directories: dict[str, frozenset[int]] = {"": frozenset()}
        for pattern in patterns:
            self._add(pattern)

    @classmethod
    def parse(cls, content: bytes, name: str = ".dockerignore") -> Self:
        """Read an ignore file. A bad pattern is an error, since skipping it might leak a file."""
        ignore = cls()
        for number, line in enumerate(decode_text(content, name).split("\n"), 1):
            try:
                if not line.startswith("#"):
                    ignore._add(line)
            except InvalidRequestError as error:
                raise bad_line(name, number, error.message.removesuffix(".")) from None
        return ignore

    def excludes(self, path: str) -> bool:
        """Return whether the path is left out. The last pattern for it or a parent decides."""
        known, unknown = path.rpartition("/")[0], []
        while known not in self._directories:
            unknown.append(known)
            known = known.rpartition("/")[0]
        inherited = self._directories[known]
        for directory in reversed(unknown):
            inherited = self._directories[directory] = self._matching_rules(directory, inherited)
        matching = self._matching_rules(path, inherited)
        return bool(matching) and self._rules[max(matching)][2]

    def may_include_below(self, directory: str) -> bool:
        """Return whether a directory that is left out must still be walked, for a `!` pattern."""
        return any(
            _may_match_below(pattern, directory)
            for pattern, _, excludes in self._rules
            if not excludes
        )

    def _add(self, line: str) -> None:
        if not (line := line.strip()):
            return
        if not (pattern := line.removeprefix("!").strip()):
            raise InvalidRequestError("`!` needs a pattern after it.")
        if len(self._rules) == MAX_PATTERNS:
            raise InvalidRequestError(f"There may be at most {MAX_PATTERNS} patterns.")
        pattern = posixpath.normpath(pattern).lstrip("/")
        self._rules.append((pattern, compile_pattern(pattern), not line.startswith("!")))

    def _matching_rules(self, path: str, inherited: frozenset[int]) -> frozenset[int]:
        """As in BuildKit, a rule that would change nothing for a directory is not inherited."""
        matching, excluded = [], False
        for index, (_, expression, excludes) in enumerate(self._rules):
            if index in inherited or (excludes != excluded and expression.fullmatch(path)):
                matching.append(index)
                excluded = excludes
        return frozenset(matching)


def matches(pattern: str, path: str, *, double_star: bool = False) -> bool:
    """Return whether a whole path matches, as Go's `filepath.Match` would say.

    With `double_star`, `**` crosses directories, as in `.dockerignore` and `COPY --parents`.
    """
    return compile_pattern(pattern, double_star=double_star).fullmatch(path) is not None


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str, *, double_star: bool = True) -> re.Pattern[str]:
    """Return an expression for `fullmatch`, or raise InvalidRequestError for a bad pattern."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise InvalidRequestError(f"A pattern may have at most {MAX_PATTERN_LENGTH} characters.")
    if double_star and re.fullmatch(r"\*\*[^/*?\[\]\\][^*?\[\]\\]*", pattern):
        # Docker reads `**.log` as any path that ends so.
        return re.compile(f".*{re.escape(pattern[2:])}", re.DOTALL)
    tokens = [found[0] for found in _TOKEN.finditer(pattern)]
    try:
        if double_star:
            return re.compile("|".join(map(_join_parts, _readings(tokens))), re.DOTALL)
        single = [part for each in tokens for part in (each[1:] if each[:2] == "**" else [each])]
        return re.compile(_translate_part(single), re.DOTALL)
    except ValueError as error:
        raise InvalidRequestError(f"The pattern {pattern!r} {error}.") from None


def _readings(tokens: list[str]) -> list[list[list[str]]]:
    """Split at each `**`. One within a name has two readings: nothing, and `*/**/`."""
    readings: list[list[list[str]]] = [[[]]]
    for number, token in enumerate(tokens, 1):
        if not token.startswith("**"):
            for parts in readings:
                parts[-1].append(token)
        elif number == len(tokens):
            readings = [[*parts, ["**"]] for parts in readings]
        else:
            readings = [reading for parts in readings for reading in _with_double_star(parts)]
        if len(readings) > _MAX_READINGS:
            raise ValueError("has too many `**` within names. Write `*` there, or `/**/`")
    return readings


def _with_double_star(parts: list[list[str]]) -> list[list[list[str]]]:
    *earlier, last = parts
    if last[-1:] in ([], ["/"]):
        return [[*parts, []]]
    return [parts, [*earlier, [*last, "*", "/"], []]]


def _join_parts(parts: list[list[str]]) -> str:
    """Join by `**`. Where another one follows, the first place that fits will always do."""
    if len(parts) == 1:
        return _translate_part(parts[0])
    first, *middle, last = parts
    skips = "".join(f"(?>(?:.*?/)??{_translate_part(part)})" for part in middle)
    ending = ".*" if last == ["**"] else f"(?:.*/)?{_translate_part(last)}"
    return _translate_part(first) + skips + ending


def _translate_part(tokens: list[str]) -> str:
    """Join by `*`. Where another one follows, the first place that fits will always do."""
    runs = [""]
    for token in tokens:
        if token == "*":
            runs.append("")
        else:
            runs[-1] += _translate_character(token)
    if len(runs) == 1:
        return runs[0]
    first, *middle, last = runs
    return first + "".join(f"(?>[^/]*?{run})" for run in middle) + f"[^/]*{last}"


def _translate_character(token: str) -> str:
    if token in ("[", "\\"):
        raise ValueError(f"has a `{token}` that is not finished. To match one, write `\\{token}`")
    if token == "?":
        return "[^/]"
    if not token.startswith("["):
        return re.escape(token[-1])
    negation = "^" if token[1] == "^" else ""
    members = re.findall(_MEMBER, token[1 + len(negation) : -1], re.DOTALL)
    ranges = [(low[-1], (high or low)[-1]) for low, high in members]
    if any(low > high for low, high in ranges):
        raise ValueError("has a range that runs backwards. Write it like `[a-z]`")
    spelled = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges)
    return f"(?!/)[{negation}{spelled}]"


def _may_match_below(pattern: str, directory: str) -> bool:
    wanted, names = pattern.split("/"), directory.split("/")
    for part, name in zip(wanted, names, strict=False):
        if "**" in part or "[" in part or "\\" in part:
            return True
        if not matches(part, name):
            return False
    return len(wanted) > len(names)
