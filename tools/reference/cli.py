"""The command line's reference is made from each command's help."""

from collections.abc import Iterator

from pinfold.cli.app import build
from pinfold.cli.parser.grammar import Command
from pinfold.cli.parser.help import entry, usage
from tools.reference.markdown import block, prose, table

_INTRODUCTION = """\
Each command prints its own part of this page with `--help`. Durations look like `90s` or `1h30m`,
and sizes like `512M` or `2G`. A command exits with 1 if it fails and with 2 on bad usage, unless it
says otherwise. `PINFOLD_DEBUG=1` shows the traceback of an unexpected error."""


def commands() -> Iterator[str]:
    yield "# Command line"
    yield _INTRODUCTION
    yield from _command(build([]))


def _command(command: Command) -> Iterator[str]:
    if len(command.path) > 1:
        yield f"{'#' * len(command.path)} {' '.join(command.path)}"
        yield prose(command.description)
    if not command.subcommands:
        yield block(usage(command))
    entries = [entry(each) for each in command.parameters if not each.declared.hidden]
    rows = [(f"`{written.replace('|', ', ')}`", prose(meaning)) for written, meaning in entries]
    yield table(("Argument", "Meaning"), rows)
    for each in command.subcommands.values():
        yield from _command(each)
