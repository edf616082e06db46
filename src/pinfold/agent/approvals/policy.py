"""The approval policy: its file, and its verdict on a call."""

import os
import posixpath
import shlex
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NamedTuple, Self

from pinfold.agent.approvals import shell
from pinfold.agent.approvals.rules import Action, Rule
from pinfold.model.errors import InvalidRequestError
from pinfold.workspace.tools import TOOLS

_VERSION = 1
_MAX_FILE = 2**20
_BY_STRICTNESS = ("allow", "ask", "deny")
_GOVERNED = (*TOOLS, "task", "skill")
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


class Verdict(NamedTuple):
    action: str
    reason: str = ""


@dataclass(frozen=True)
class Approvals:
    """`document` is what the policy's TOML file holds. With none, the default rules apply."""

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
        self._rules  # noqa: B018  # Reading them checks them.

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE + 1)
        if len(content) > _MAX_FILE:
            raise InvalidRequestError(f"{path} is larger than 1 MiB.")
        try:
            return cls(tomllib.loads(content.decode("utf-8-sig")))
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{path} is not UTF-8. Save it as that.") from None
        except (tomllib.TOMLDecodeError, InvalidRequestError) as error:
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
    """The first rule that fits decides for each command of a line, and the strictest wins."""
    verdicts = []
    if tool == "bash":
        line = shell.parse(arguments["command"])
        start = posixpath.join(directory, arguments.get("cwd", "."))
        paths = _relative(line.words, start, directory)
        # Allowing a command does not allow the files that a rule guards, in that line.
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
    rule.spec  # noqa: B018  # Compiling the paths checks them.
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
