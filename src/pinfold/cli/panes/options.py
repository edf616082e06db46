"""Arguments and options that several pane commands share."""

from typing import Annotated

import typer

from pinfold.cli.options import duration

Name = Annotated[str, typer.Argument(metavar="NAME", help="The pane.")]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="The panes.")]
Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Upload without asking. It does not imply --trust.")
]
Force = Annotated[
    bool, typer.Option("--force", "-f", help="Delete without asking, even unapplied work.")
]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the name, and do not attach.")]
Settings = Annotated[
    bool, typer.Option("--settings", help="Bring your own settings for the agent, less secrets.")
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        "--allow", metavar="LIST", help="Also reach these presets, domains and CIDRs. Repeatable."
    ),
]
Idle = Annotated[
    str | None,
    typer.Option(
        "--idle", metavar="DURATION", parser=duration, help="Stop after this long unused: 1h."
    ),
]
