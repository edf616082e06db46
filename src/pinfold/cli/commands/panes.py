"""`pane`."""

import typer

from pinfold.cli.panes import managing, reviewing, starting


def register(app: typer.Typer) -> None:
    pane = typer.Typer(
        help="Terminal agents, each in a sandbox with a copy of your repository.",
        no_args_is_help=True,
    )
    for command in (
        *(starting.start, starting.race, managing.ls, managing.attach),
        *(reviewing.diff, reviewing.compare, reviewing.apply, reviewing.undo, reviewing.sync),
        *(managing.stop, starting.replace, managing.rm, starting.login),
    ):
        pane.command()(command)
    app.add_typer(pane, name="pane")
