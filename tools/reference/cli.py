"""The command line's reference is made from each command's help."""

import re
from collections.abc import Iterator
from typing import Any

from pinfold.cli.app import build
from tools.reference.markdown import block, prose, table

_TYPE = re.compile(r" <[^|>]*>$")
_INTRODUCTION = """\
Each command prints its own part of this page with `--help`. Durations look like `90s` or `1h30m`,
and sizes like `512M` or `2G`. A command exits with 1 if it fails and with 2 on bad usage, unless it
says otherwise. `PINFOLD_DEBUG=1` shows the traceback of an unexpected error."""


def commands() -> Iterator[str]:
    yield "# Command line"
    yield _INTRODUCTION
    yield from _command(build([]), "pinfold", None)


def _command(command: Any, name: str, parent: Any) -> Iterator[str]:
    context = command.context_class(command, info_name=name, parent=parent)
    if parent:
        yield f"{'#' * min(context.command_path.count(' ') + 1, 3)} {context.command_path}"
        yield prose(command.help)
    children = getattr(command, "commands", {})
    if not children:
        yield block(" ".join([context.command_path, *command.collect_usage_pieces(context)]))
    records = filter(None, (each.get_help_record(context) for each in command.params))
    rows = [
        (f"`{_TYPE.sub('', flags).replace('|', ', ')}`", prose(text)) for flags, text in records
    ]
    yield table(("Argument", "Meaning"), rows)
    for child_name, child in children.items():
        if not child.hidden:
            yield from _command(child, child_name, context)
