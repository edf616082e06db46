"""Answers `pinfold __complete`, by which the scripts beside this file ask what may come next.

The scripts send the line up to the cursor on stdin, since it may hold a secret. Each answer line
is a word, a tab and a description. An empty line tells the shell to offer file names too.
"""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress

from pinfold.cli.app import build
from pinfold.cli.output.outcome import UsageError
from pinfold.cli.parser.grammar import Parameter
from pinfold.cli.parser.help import summary
from pinfold.cli.parser.words import Words

_FILES = ""
_FILE_NAMES = ("FILE", "PATH")
_CURSOR = "\0"


def answer() -> None:
    line = sys.stdin.buffer.read().decode(errors="replace")
    # The cursor may be on the program's own name, or the line may have a flag that does not exist.
    with suppress(ValueError, UsageError):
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


def _offers(typed: list[str], partial: str) -> Iterator[str]:
    words = Words(build(typed), typed)
    while words.command.subcommands and words.positionals:
        name, *rest = words.positionals
        if name not in words.command.subcommands:
            return
        words = Words(words.command.subcommands[name], rest)
    command = words.command
    spelling, equals, value = partial.partition("=")
    if words.unfinished:
        yield from _values(words, words.unfinished, partial)
    elif partial.startswith("-") and not words.flags_ended:
        if equals and spelling in command.flags:
            for each in _values(words, command.flags[spelling], value):
                yield each and f"{spelling}={each}"
        for word, flag in command.flags.items():
            if word.startswith(partial) and not flag.declared.hidden:
                yield f"{word}\t{flag.declared.description}"
    elif command.subcommands:
        for name, subcommand in command.subcommands.items():
            if name.startswith(partial):
                yield f"{name}\t{summary(subcommand)}"
    elif argument := _next_argument(words):
        yield from _values(words, argument, partial)


def _next_argument(words: Words) -> Parameter | None:
    for index, each in enumerate(words.command.arguments):
        if each.is_list or index == len(words.positionals):
            return each
    return None


def _values(words: Words, parameter: Parameter, partial: str) -> Iterator[str]:
    command, declared = words.command, parameter.declared
    values = declared.complete(partial) if declared.complete else parameter.choices
    if declared.complete_within:
        values = declared.complete_within(words.positionals[0])
    yield from (f"{each}\t" for each in values if each.startswith(partial))
    copies = command.path[-1] == "cp" and parameter in command.arguments
    if declared.value_name in _FILE_NAMES or (copies and ":" not in partial):
        yield _FILES
