"""The `ps`, `logs` and `kill` commands inspect and signal what runs in a sandbox."""

import shlex
from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import get_sandbox
from pinfold.cli.options.common import AsJson, Name
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import ago, notify, print_records, span
from pinfold.cli.output.outcome import UsageError
from pinfold.cli.output.stdio import ScreenedOutput
from pinfold.model.errors import NotFoundError
from pinfold.model.protocol.screens import LOGIN_SHELL
from pinfold.sdk.commands.command import Command
from pinfold.sdk.commands.results import OutputDroppedError
from pinfold.sdk.records import CommandInfo
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

_SHOWN_CHARACTERS = 200
# These are Linux's numbers, which the client's own system may not share.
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


def ps(name: Name, as_json: AsJson = False) -> None:
    """List the commands of a sandbox's latest session, newest first."""
    found = (command.info for command in get_sandbox(name).commands())
    print_records(found, ("ID", "STATUS", "STARTED", "TOOK", "USER", "COMMAND"), _row, as_json)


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
    line = shown_argv(info.argv)
    return f"(service {info.service}) {line}" if info.service else line


def shown_argv(argv: tuple[str, ...]) -> str:
    line = "(login shell)" if argv == LOGIN_SHELL else shlex.join(argv)
    return line if len(line) <= _SHOWN_CHARACTERS else f"{line[:_SHOWN_CHARACTERS]}..."


def logs(
    name: Name,
    command_id: Annotated[
        str | None, argument("COMMAND_ID", "The command's id. By default, the latest command.")
    ] = None,
    follow: Annotated[
        bool, option("--follow -f", "Keep printing until the command and its daemons end.")
    ] = False,
) -> int:
    """Print the output of a command and its daemons, keeping stdout and stderr apart.

    It exits with 1 if a part of the output is no longer kept.
    """
    command = _find(get_sandbox(name), command_id)
    screened, is_whole = ScreenedOutput(), True
    with command.output(follow=follow, daemons="follow") as output:
        while True:
            try:
                for chunk in output:
                    screened.write(chunk.stream, chunk.data)
                break
            except OutputDroppedError as gap:
                notify(gap.message)
                is_whole = False
    if command.info.exit_reason:
        notify(command.info.exit_reason.message)
    return 0 if is_whole else 1


def _find(sandbox: Sandbox, command_id: str | None) -> Command:
    if command_id is not None:
        return sandbox.get_command(command_id)
    if latest := next((each for each in sandbox.commands() if not each.info.service), None):
        return latest
    raise NotFoundError(f"Sandbox {sandbox.name} has run no command in its latest session.")


def _signal_number(text: str) -> int:
    if text.isdecimal():
        return int(text)
    if number := _SIGNALS.get(text.upper().removeprefix("SIG")):
        return number
    raise UsageError(f"--signal takes a number or one of {', '.join(_SIGNALS)}.")


def kill(
    name: Name,
    command_id: Annotated[str, argument("COMMAND_ID", "The command's id, from `pinfold ps`.")],
    signal: Annotated[
        str, option("--signal -s SIGNAL", "Send this signal, by its name or its number.")
    ] = "TERM",
    everything: Annotated[
        bool, option("--all", "Signal all that it started, even outside its process group.")
    ] = False,
) -> None:
    """Send a signal to a command's process group."""
    number = _signal_number(signal)
    command = get_sandbox(name).get_command(command_id)
    command.kill(number, scope="all" if everything else "group")
