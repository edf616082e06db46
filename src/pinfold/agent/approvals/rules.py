"""One rule, and whether it fits one action."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from pathspec import PathSpec


@dataclass(frozen=True)
class Action:
    """A tool call, or one of the commands in a `bash` call."""

    tool: str
    argv: Sequence[str] = ()
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Rule:
    """All of its conditions must hold. Those of `allow` are read narrowly, the others widely."""

    action: str
    tools: Sequence[str] = ()
    commands: Sequence[Sequence[str]] = ()
    paths: Sequence[str] = ()
    reason: str = ""

    def fits(self, action: Action) -> bool:
        narrow = self.action == "allow"
        if self.tools and action.tool not in self.tools:
            return False
        runs = _starts_with if narrow else _contains
        if self.commands and not (action.argv and any(runs(action.argv, c) for c in self.commands)):
            return False
        matches = [self.spec.match_file(path) for path in action.paths] if self.paths else [True]
        return bool(matches) and (all if narrow else any)(matches)

    @cached_property
    def spec(self) -> PathSpec:  # type: ignore[type-arg]
        return PathSpec.from_lines("gitignore", self.paths)


def _starts_with(argv: Sequence[str], pattern: Sequence[str]) -> bool:
    return len(argv) >= len(pattern) and all(
        any(fnmatchcase(word, choice) for choice in wanted.split("|"))
        for word, wanted in zip(argv, pattern, strict=False)
    )


def _contains(argv: Sequence[str], pattern: Sequence[str]) -> bool:
    # A program in a variable could be any, so its arguments decide.
    is_unknown = len(pattern) > 1 and re.search("[$`]", argv[0])
    return bool(is_unknown or _starts_with(argv, pattern[:1])) and all(
        any(_is_word(word, choice) for word in argv[1:] for choice in wanted.split("|"))
        for wanted in pattern[1:]
    )


def _is_word(word: str, wanted: str) -> bool:
    if re.fullmatch(r"-\w", wanted):
        return bool(re.fullmatch(r"-\w+", word)) and wanted[1] in word
    if wanted.startswith("--") and re.match(r"--\w", word):  # Long options can be cut short.
        return wanted.startswith(word.partition("=")[0]) or fnmatchcase(word, wanted)
    return fnmatchcase(word, wanted)
