"""Options of the commands that attach."""

from typing import Annotated

import typer

from pinfold.cli.terminal.keys import detach_pattern
from pinfold.model.errors import PinfoldError


def _checked_key(key: str) -> str:
    try:
        detach_pattern(key)
    except PinfoldError as error:
        raise typer.BadParameter(error.message) from None
    return key


Clipboard = Annotated[
    bool, typer.Option("--clipboard", help="Let the terminal's programs write your clipboard.")
]
DetachKey = Annotated[
    str,
    typer.Option(
        "--detach-key",
        metavar="KEY",
        parser=_checked_key,
        help="Leaves the terminal running: such as ctrl-q, or none.",
    ),
]
Cwd = Annotated[
    str | None, typer.Option("--cwd", "-w", metavar="DIR", help="The directory to run in.")
]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")]
Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Pass stdin on, which is the default.")
]
