"""This module finds what a line of shell would run, as far as it can without running it."""

import posixpath
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Node

_WRAPPERS = {
    *("sudo", "doas", "env", "command", "builtin", "exec", "nohup", "setsid", "nice", "ionice"),
    *("time", "timeout", "stdbuf", "xargs", "busybox", "flock", "chroot", "watch", "runuser"),
}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash", "su"}
_FIND_RUNS = {"-exec", "-execdir", "-ok", "-okdir"}
_WORDS = {"word", "string", "raw_string", "ansi_c_string", "concatenation"}
_WRAPPER_WORDS = 24
_MAX_DEPTH = 5


@dataclass
class ParsedLine:
    """A parsed line has the argv of each of its commands, and every word that may name a file.

    It is `opaque` if some part of it cannot be known before it runs.
    """

    commands: list[list[str]] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    opaque: bool = False


def parse(text: str) -> ParsedLine:
    line = ParsedLine()
    _read(text, line, 0)
    return line


def _read(text: str, line: ParsedLine, depth: int) -> None:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    if depth > _MAX_DEPTH:
        line.opaque = True
        return
    source = text.replace("\\\n", "").encode(errors="replace")
    root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
    line.opaque |= root.has_error
    pending = [root]
    while pending:
        node = pending.pop()
        pending += reversed(node.named_children)
        if node.type in _WORDS:
            line.words.append(_unquoted(node).rpartition("=")[2].lstrip("@"))
        elif node.type == "command":
            for argv in _unwrapped(_argv(node)):
                line.commands.append(argv)
                script = _script(argv, node)
                line.opaque |= script is None
                if script:
                    _read(script, line, depth + 1)


def _argv(command: "Node") -> list[str]:
    nodes = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    # The grammar takes the arguments after a redirection for more of its destinations.
    for redirect in _redirects(command):
        nodes += redirect.children_by_field_name("destination")[1:]
    return [_unquoted(node) for node in nodes]


def _redirects(command: "Node") -> list["Node"]:
    owners, node = [command], command
    # A redirection after `a && b` is attached to the whole list, though it is b's.
    while (parent := node.parent) and parent.type in ("list", "pipeline", "redirected_statement"):
        if parent.type != "redirected_statement" and node.next_named_sibling:
            break
        owners.append(node := parent)
    return [each for owner in owners for each in owner.children_by_field_name("redirect")]


def _unwrapped(argv: list[str]) -> Iterator[list[str]]:
    """Yield the command, and each that it may run through a wrapper such as `sudo` or `find`.

    Each wrapper has its own options, so any word after one may be the program.
    """
    program = posixpath.basename(argv[0]) if argv else ""
    starts = [0] if argv else []
    if program in _WRAPPERS:
        starts += [n for n, word in enumerate(argv[:_WRAPPER_WORDS]) if n and word[:1] != "-"]
    if any(posixpath.basename(argv[start]) == "find" for start in starts):
        starts += [n + 1 for n, word in enumerate(argv[:-1]) if word in _FIND_RUNS][:_WRAPPER_WORDS]
    for start in starts:
        yield [posixpath.basename(argv[start]), *argv[start + 1 :]]


def _script(argv: list[str], command: "Node") -> str | None:
    """Return the shell text that `argv` is given to run: empty if none, and None if it is piped."""
    program, *arguments = argv
    if program == "eval":
        return " ".join(arguments)
    if program not in _SHELLS:
        return ""
    for position, word in enumerate(arguments):
        if word.startswith("-") and not word.startswith("--") and "c" in word:
            return next((each for each in arguments[position:] if not each.startswith("-")), "")
    for redirect in _redirects(command):
        if redirect.type == "herestring_redirect":
            return _unquoted(redirect.named_children[-1])
        for part in redirect.named_children:
            if part.type == "heredoc_body":
                return _text(part)
    return None if all(word[:1] == "-" and word[:2] != "--" for word in arguments) else ""


def _unquoted(node: "Node") -> str:
    text = _text(node)
    if not {*"'\"\\"} & {*text}:
        return text
    try:
        return " ".join(shlex.split(text.removeprefix("$") if text.startswith("$'") else text))
    except ValueError:
        return text


def _text(node: "Node") -> str:
    return (node.text or b"").decode(errors="replace")
