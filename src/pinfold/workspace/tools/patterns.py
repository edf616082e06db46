"""Glob patterns as models write them: those of .gitignore, with `{a,b}`."""

import re

from pathspec import PathSpec

from pinfold.workspace.tools.calls import ToolError

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 256


class Glob:
    """`names` are patterns for a file's own name, with which a search can skip most files."""

    def __init__(self, pattern: str) -> None:
        if pattern.startswith(("/", "!", "../")):
            raise ToolError("A glob cannot start with /, ! or ../. Give the directory as path.")
        choices = [re.sub("/$", "/**", choice) for choice in _expand(pattern)]
        self.names = sorted({choice.rpartition("/")[2].replace("**", "*") for choice in choices})
        try:
            lines = [re.sub("^#", r"\\#", re.sub(r"^\./", "/", choice)) for choice in choices]
            self._spec = PathSpec.from_lines("gitignore", lines)
        except (ValueError, re.error):
            raise ToolError(f"{pattern!r} is not a valid glob.") from None

    def matches(self, relative_path: str) -> bool:
        return self._spec.match_file(relative_path)


def _expand(pattern: str) -> list[str]:
    done, pending = [], [pattern]
    while pending:
        text = pending.pop()
        if group := _BRACES.search(text):
            pending += [
                text[: group.start()] + x + text[group.end() :] for x in group[1].split(",")
            ]
        else:
            done.append(text)
        if len(done) + len(pending) > _MAX_ALTERNATIVES:
            raise ToolError(f"A glob may have {_MAX_ALTERNATIVES} alternatives.")
    return done
