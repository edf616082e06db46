"""Glob patterns as models write them: with `**` and `{a,b}`, and a bare name at any depth."""

import re
from fnmatch import fnmatchcase

from pinfold.workspace.tools.calls import ToolError

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 256


class Glob:
    """`names` are patterns for a file's own name, with which a search can skip most files."""

    def __init__(self, pattern: str) -> None:
        if not pattern or pattern.startswith(("/", "!", "../")):
            raise ToolError("A glob cannot be empty or start with /, ! or ../. Use path instead.")
        self._choices = [_parts(choice) for choice in _expand(pattern)]
        self.names = sorted({parts[-1] for parts in self._choices})

    def matches(self, relative_path: str) -> bool:
        return any(_matches(parts, relative_path.split("/")) for parts in self._choices)


def _parts(pattern: str) -> list[str]:
    if "/" not in pattern:
        pattern = f"**/{pattern}"
    pattern = re.sub(r"/(\*\*)?$", "/**/*", pattern)
    return [part for part in pattern.split("/") if part not in ("", ".")] or ["*"]


def _matches(parts: list[str], names: list[str]) -> bool:
    reached = {0}  # How many of `names` the parts so far can account for.
    for part in parts:
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and fnmatchcase(names[n], part)}
    return len(names) in reached


def _expand(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if group := _BRACES.search(text):
            before, after = text[: group.start()], text[group.end() :]
            pending += [before + choice + after for choice in group[1].split(",")]
        else:
            done.append(text)
        if len(done) + len(pending) > _MAX_ALTERNATIVES:
            raise ToolError(f"A glob may have {_MAX_ALTERNATIVES} alternatives.")
    return done
