"""Runs the program that ends the command line of `run` or `exec`.

Scripts run many programs, and most need only a `SandboxLink`. So the rest of the SDK and the code
for terminals are imported when they are asked for.
"""

from queue import SimpleQueue
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pinfold.cli.foreground.command import Event, run_in_foreground
from pinfold.cli.options.common import AsUser, Cwd, Env, EnvFiles, Sudo
from pinfold.cli.options.declare import argument, option
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output import stdio
from pinfold.model.io.variables import gather_env
from pinfold.sdk.commands.command import Output
from pinfold.sdk.commands.launch import attach, command_body
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.facade import entered_as

if TYPE_CHECKING:
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox

Argv = Annotated[
    list[str], argument("COMMAND", "The program and its arguments, after --. No shell reads them.")
]


class CommandFlags(NamedTuple):
    """These flags say how `run` and `exec` run their program."""

    timeout: Annotated[
        str | None,
        option("--timeout DURATION", "Kill the command, and all that it started, after this long."),
    ] = None
    env: Env = None
    env_files: EnvFiles = None
    cwd: Cwd = None
    sudo: Sudo = False
    user: AsUser = None
    no_stdin: Annotated[
        bool, option("--no-stdin -n", "Leave stdin unread, as a `while read` loop needs.")
    ] = False
    tty: Annotated[bool, option("--tty -t", "Give the command a terminal.")] = False
    interactive: Annotated[
        bool, option("--interactive -i", "Pass stdin on to the command, which is the default.")
    ] = False


class Program:
    """Runs a program as its flags say: on this process's streams, in a terminal, or detached."""

    def __init__(self, argv: list[str], flags: CommandFlags, attaching: AttachFlags) -> None:
        self._argv, self._flags, self._attach = argv, flags, attaching
        self._options: dict[str, Any] = {"cwd": flags.cwd, "sudo": flags.sudo}
        self._options |= {"env": gather_env(flags.env, flags.env_files), "timeout": flags.timeout}

    def on_our_streams(self, link: SandboxLink, events: SimpleQueue[Event]) -> int:
        stdin = None if self._flags.no_stdin else stdio.stdin_chunks()
        stream = entered_as(Output, attach)(link, command_body(self._argv, **self._options), stdin)
        return run_in_foreground(stream, events, clipboard=self._attach.clipboard)

    def in_terminal(self, sandbox: "Sandbox", *, may_detach: bool) -> int:
        from pinfold.cli.foreground import terminal

        started = terminal.start_terminal(sandbox, self._argv, **self._options)
        way_back = terminal.attach_command(sandbox.name, started) if may_detach else None
        stdin = not self._flags.no_stdin
        return terminal.attach_and_report(started, self._attach, way_back, stdin=stdin)

    def detached(self, sandbox: "Sandbox") -> str:
        if not self._flags.tty:
            return sandbox.start(self._argv, **self._options).id
        from pinfold.cli.foreground import terminal

        return terminal.start_terminal(sandbox, self._argv, **self._options).id
