"""`ps`, `logs` and `kill`."""

import shlex
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, complain, print_json, print_table, span
from pinfold.cli.terminal.watching import Watcher
from pinfold.model.errors import NotFoundError
from pinfold.model.screens import LOGIN_SHELL
from pinfold.sdk.commands.command import Command
from pinfold.sdk.commands.results import OutputDroppedError
from pinfold.sdk.records import CommandInfo
from pinfold.sdk.sandbox.sync import Sandbox

_SHOWN_CHARACTERS = 200
# Linux's numbers, whatever this machine is.
_SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "ABRT": 6,
    "KILL": 9,
    "USR1": 10,
    "USR2": 12,
    "PIPE": 13,
    "ALRM": 14,
    "TERM": 15,
    "CONT": 18,
    "STOP": 19,
    "TSTP": 20,
    "WINCH": 28,
}


def register(app: typer.Typer) -> None:
    for command in (ps, logs, kill):
        app.command()(command)


def ps(name: options.Name, as_json: options.AsJson = False) -> None:
    """List the commands of a sandbox, newest first."""
    commands = [command.info for command in Sandbox.get(name, client=connect()).commands()]
    if as_json:
        print_json([info.raw for info in commands])
    else:
        print_table(("ID", "STATUS", "STARTED", "TOOK", "USER", "COMMAND"), map(_row, commands))


def _row(info: CommandInfo) -> tuple[str, ...]:
    status = "running" if info.exit_code is None else f"exit {info.exit_code}"
    return (
        info.id,
        f"{status} ({info.exit_reason.code})" if info.exit_reason else status,
        ago(info.started_at),
        "" if info.duration is None else span(info.duration),
        info.user or "",
        command_line(info),
    )


def command_line(info: CommandInfo) -> str:
    line = "(login shell)" if info.argv == LOGIN_SHELL else shlex.join(info.argv)
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."


def logs(
    name: options.Name,
    command_id: Annotated[
        str | None, typer.Argument(metavar="COMMAND_ID", help="The latest if you give none.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on until the command and its daemons end.")
    ] = False,
) -> int:
    """Print the output of a command and its daemons, each stream to its own.

    Exits with 1 if a part of it is no longer kept.
    """
    command = _find(Sandbox.get(name, client=connect()), command_id)
    watcher, is_whole = Watcher(), True
    with command.output(follow=follow, daemons="follow") as output:
        while True:
            try:
                for chunk in output:
                    watcher.write(chunk.stream, chunk.data)
                break
            except OutputDroppedError as gap:
                complain(gap.message)
                is_whole = False
    if command.info.exit_reason:
        complain(command.info.exit_reason.message)
    return 0 if is_whole else 1


def _find(sandbox: Sandbox, command_id: str | None) -> Command:
    if command_id is not None:
        return sandbox.get_command(command_id)
    if latest := next(sandbox.commands(), None):
        return latest
    raise NotFoundError(f"Sandbox {sandbox.name} has run no command in its latest session.")


def _signal_number(text: str) -> int:
    if text.isdecimal():
        return int(text)
    if number := _SIGNALS.get(text.upper().removeprefix("SIG")):
        return number
    raise typer.BadParameter(f"Give a number or one of {', '.join(_SIGNALS)}.")


def kill(
    name: options.Name,
    command_id: Annotated[str, typer.Argument(metavar="COMMAND_ID", help="From `pinfold ps`.")],
    signal: Annotated[
        str, typer.Option("--signal", "-s", metavar="SIGNAL", help="A name or a number.")
    ] = "TERM",
    everything: Annotated[
        bool, typer.Option("--all", help="Also what has left the command's process group.")
    ] = False,
) -> None:
    """Send a signal to a command."""
    number = _signal_number(signal)
    command = Sandbox.get(name, client=connect()).get_command(command_id)
    command.kill(number, scope="all" if everything else "group")
