"""`agent`."""

import typer

from pinfold.cli.agent import results, runs, starting


def register(app: typer.Typer) -> None:
    agent = typer.Typer(help="A coding agent that works in a sandbox.", no_args_is_help=True)
    for command in (
        *(starting.run, starting.chat),
        *(runs.ls, runs.show, runs.attach, runs.resume, runs.cancel),
        *(runs.approve, runs.decline, runs.answer),
        *(results.diff, results.apply, results.undo, results.rm),
    ):
        agent.command()(command)
    app.add_typer(agent, name="agent")
