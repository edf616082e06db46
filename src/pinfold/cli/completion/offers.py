"""Answers `pinfold __complete`, by which the scripts beside this file ask what may come next.

The scripts send the line up to the cursor on stdin, since it may hold a secret. Each answer line
is a word, a tab and a description. An empty line tells the shell to offer file names too.
"""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import typer
from typer.core import TyperArgument, TyperGroup, TyperOption

from pinfold.cli.app import build

_FILES = ""
_FILE_METAVARS = ("FILE", "PATH", "[PATH]...")
_CURSOR = "\0"


def answer() -> None:
    line = sys.stdin.buffer.read().decode(errors="replace")
    with suppress(ValueError):  # The cursor is on the program's own name.
        _, *words, partial = _split(line)
        sys.stdout.buffer.write("".join(f"{each}\n" for each in _offers(words, partial)).encode())


def _split(line: str) -> list[str]:
    """Split the line into words. The last is being typed, and may be empty or in open quotes."""
    line = line.removesuffix("\n").replace("\\\n", "") + _CURSOR
    for closing in ("", '"', "'"):
        with suppress(ValueError):
            words = shlex.split(line + closing)
            while re.match(r"\w+=", words[0]) and words[1:]:
                del words[0]
            return [*words[:-1], words[-1].removesuffix(_CURSOR)]
    return []


def _offers(words: list[str], partial: str) -> Iterator[str]:
    command: Any = build(words)
    context = typer.Context(command, **command.context_settings)
    while isinstance(command, TyperGroup) and words:
        if not (command := command.commands.get(words.pop(0))):
            return
        context = typer.Context(command, parent=context)
    options = {
        spelling: each
        for each in command.params
        if isinstance(each, TyperOption) and not each.is_flag
        for spelling in each.opts
    }
    arguments = [each for each in command.params if isinstance(each, TyperArgument)]
    pending, options_ended = None, False
    for word in words:
        if pending:
            pending = None
        elif word == "--" and not options_ended:
            options_ended = True
        elif word.startswith("-") and word != "-" and not options_ended:
            pending = options.get(word if word.startswith("--") else f"-{word[-1]}")
        elif arguments and arguments[0].nargs == 1:
            del arguments[0]
        elif arguments and arguments[0].metavar == "COMMAND":
            return  # The rest is another program's.

    flag, equals, value = partial.partition("=")
    if pending:
        yield from _values(pending, context, partial)
    elif options_ended or not (partial.startswith("-") or isinstance(command, TyperGroup)):
        yield from _values(arguments[0], context, partial) if arguments else ()
    elif equals and flag in options:
        for each in _values(options[flag], context, value):
            yield each and f"{flag}={each}"
    else:
        for each in command.shell_complete(context, partial):
            yield f"{each.value}\t{' '.join((each.help or '').split())}"


def _values(
    parameter: TyperArgument | TyperOption, context: typer.Context, partial: str
) -> Iterator[str]:
    yield from (f"{each.value}\t" for each in parameter.shell_complete(context, partial))
    copies = context.command.name == "cp" and isinstance(parameter, TyperArgument)
    if parameter.metavar in _FILE_METAVARS or (copies and ":" not in partial):
        yield _FILES
