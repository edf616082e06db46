"""Reads the approval policy from its file, and judges each tool call by it."""

import os
import posixpath
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple, Self

from pathspec import PathSpec

from pinfold.agent.approvals import code_parser, shell_parser
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import read_toml
from pinfold.workspace.tools import TOOLS

_VERSION = 1
_BY_STRICTNESS = ("allow", "ask", "deny")
_GOVERNED = (*TOOLS, "task", "skill")


class Verdict(NamedTuple):
    """A verdict is `allow`, `ask` or `deny`, with the reason to show."""

    action: str
    reason: str = ""


@dataclass(frozen=True)
class Action:
    """An action is what a rule is matched against: a tool call, or one command that it runs."""

    tool: str
    argv: Sequence[str] = ()
    paths: Sequence[str] = ()


@dataclass(frozen=True)
class Rule:
    """A rule allows, asks about or denies the actions that meet all of its conditions.

    An `allow` rule must match the start of a command and all of its paths. The other rules match
    a command's arguments in any order, and any one path. A rule for `bash` also holds for
    `run_code`, which can do all that `bash` can.
    """

    action: str
    tools: Sequence[str] = ()
    commands: Sequence[Sequence[str]] = ()
    paths: Sequence[str] = ()
    reason: str = ""

    def fits(self, action: Action) -> bool:
        narrow = self.action == "allow"
        names = {action.tool, "bash"} if action.tool == "run_code" else {action.tool}
        if self.tools and names.isdisjoint(self.tools):
            return False
        runs = _starts_with if narrow else _contains
        if self.commands and not (action.argv and any(runs(action.argv, c) for c in self.commands)):
            return False
        matches = [self.spec.match_file(path) for path in action.paths] if self.paths else [True]
        return bool(matches) and (all if narrow else any)(matches)

    @cached_property
    def spec(self) -> PathSpec:  # type: ignore[type-arg]
        return PathSpec.from_lines("gitignore", self.paths)


_DEFAULTS = (
    Rule("ask", commands=[["rm", "-r|-R|--recursive"]], reason="It deletes recursively."),
    Rule("ask", commands=[["find", "-delete"]], reason="It deletes recursively."),
    Rule(
        "ask",
        commands=[["git", "reset", "--hard"], ["git", "clean", "-f|--force"]],
        reason="It discards uncommitted work.",
    ),
    Rule("ask", commands=[["git", "push"]], reason="It changes the remote repository."),
    Rule(
        "ask",
        paths=[".env*", "!.env.example", "!.env.sample", "!.env.template"],
        reason="It touches a file that may hold secrets.",
    ),
)


@dataclass(frozen=True)
class Approvals:
    """This is an approval policy. `document` is its parsed TOML; with none, the defaults apply."""

    document: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        version = self.document.get("version", _VERSION)
        if version != _VERSION:
            raise InvalidRequestError(f"This Pinfold reads version {_VERSION}, not {version!r}.")
        for key in self.document:
            _one_of(key, ("version", "defaults", "otherwise", "rule"), "key")
        _one_of(self.document.get("otherwise", "allow"), _BY_STRICTNESS, "action")
        if not isinstance(self.document.get("defaults", True), bool):
            raise InvalidRequestError("defaults must be true or false.")
        self._rules  # noqa: B018  # Parse the rules now, so that a bad one raises here.

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy from its TOML file."""
        document = read_toml(path)
        try:
            return cls(document)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{path}: {error}") from None

    @cached_property
    def _rules(self) -> list[Rule]:
        tables = self.document.get("rule", [])
        if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
            raise InvalidRequestError("Start each rule with [[rule]].")
        rules = []
        for number, table in enumerate(tables, 1):
            try:
                rules.append(_rule(table))
            except (InvalidRequestError, ValueError) as error:
                raise InvalidRequestError(f"Rule {number}: {error}") from None
        return [*rules, *(_DEFAULTS if self.document.get("defaults", True) else ())]

    def _judge(self, tool: str, arguments: Mapping[str, Any], directory: str) -> Verdict:
        if tool not in _GOVERNED:
            return Verdict("allow")
        otherwise = Verdict(self.document.get("otherwise", "allow"), "No rule allows it.")
        return judge(self._rules, otherwise, tool, arguments, directory)


def judge(
    rules: Sequence[Rule],
    otherwise: Verdict,
    tool: str,
    arguments: Mapping[str, Any],
    directory: str,
) -> Verdict:
    """Judge a call: each command gets its first matching rule's verdict, and the strictest wins."""
    verdicts = []
    if tool in ("bash", "run_code"):
        line = (
            shell_parser.parse(arguments["command"])
            if tool == "bash"
            else code_parser.parse(arguments["code"])
        )
        start = posixpath.join(directory, arguments.get("cwd", "."))
        paths = _relative(line.words, start, directory)
        # Rules on paths apply to the whole line, even if another rule allows its commands.
        guards = [rule for rule in rules if rule.paths and not rule.commands]
        verdicts.append(_first(guards, Verdict("allow"), Action(tool, paths=paths)))
        rules = [rule for rule in rules if rule not in guards]
        actions = [
            Action(tool, argv, _relative([w for w in argv[1:] if w[:1] != "-"], start, directory))
            for argv in line.commands or [[]]
        ]
        if line.opaque:
            unread = Verdict("ask", "Part of it cannot be read before it runs.")
            verdicts.append(_first([r for r in rules if not r.commands], unread, Action(tool)))
    else:
        names = [arguments.get(name) for name in ("file_path", "path", "glob")]
        actions = [Action(tool, paths=_relative([*filter(None, names)], directory, directory))]
    verdicts += [_first(rules, otherwise, action) for action in actions]
    return max(verdicts, key=lambda verdict: _BY_STRICTNESS.index(verdict.action))


def _first(rules: Sequence[Rule], otherwise: Verdict, action: Action) -> Verdict:
    return next((Verdict(r.action, r.reason) for r in rules if r.fits(action)), otherwise)


def _relative(names: Sequence[str], start: str, directory: str) -> list[str]:
    return [posixpath.relpath(posixpath.join(start, name), directory) for name in names if name]


def _rule(table: Mapping[str, Any]) -> Rule:
    for key in table:
        _one_of(key, ("action", "tool", "command", "path", "reason"), "key")
    if "action" not in table:
        raise InvalidRequestError('It needs an action: "allow", "ask" or "deny".')
    rule = Rule(
        _one_of(table["action"], _BY_STRICTNESS, "action"),
        [_one_of(tool, _GOVERNED, "tool") for tool in _lines(table, "tool")],
        [shlex.split(" ".join(command.split())) for command in _lines(table, "command")],
        _lines(table, "path"),
        " ".join(_lines(table, "reason")) or "The approval policy says so.",
    )
    rule.spec  # noqa: B018  # Compile the paths now, so that a bad one raises here.
    return rule


def _lines(table: Mapping[str, Any], key: str) -> list[str]:
    if key not in table:
        return []
    texts = table[key] if isinstance(table[key], list) else [table[key]]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError(f"{key} must be text, or a list of texts.")
    if lines := [line.strip() for text in texts for line in text.splitlines() if line.strip()]:
        return lines
    raise InvalidRequestError(f"{key} is empty. Fill it in or remove it.")


def _one_of(value: object, known: Collection[str], what: str) -> str:
    if isinstance(value, str) and value in known:
        return value
    close = get_close_matches(str(value).lower(), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."
    raise InvalidRequestError(f"There is no {what} {value!r}. {hint}")


def _starts_with(argv: Sequence[str], pattern: Sequence[str]) -> bool:
    """Tell whether a command begins with the pattern's words, as an `allow` rule requires."""
    return len(argv) >= len(pattern) and all(
        any(fnmatchcase(word, choice) for choice in wanted.split("|"))
        for word, wanted in zip(argv, pattern, strict=False)
    )


def _contains(argv: Sequence[str], pattern: Sequence[str]) -> bool:
    """Tell whether a command runs the pattern's program, with its other words in any order."""
    # A variable could name any program, so only the arguments are matched.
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
