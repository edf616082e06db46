"""The `run` and `exec` commands run a program in a sandbox.

They import the code for terminals only when one is asked for, since most programs need none.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Annotated, Any, NamedTuple

from pinfold.cli.commands.sandboxes.creation import prepare_engine
from pinfold.cli.commands.sandboxes.shared import open_sandbox, when_drives_are_free
from pinfold.cli.connect import connect, mention_waits
from pinfold.cli.foreground.command import Event, catching_signals, run_in_foreground, signalled
from pinfold.cli.options.common import AsUser, Cwd, Env, EnvFiles, Name, Sudo
from pinfold.cli.options.declare import argument, option, without
from pinfold.cli.options.environment import gather_env
from pinfold.cli.options.sandbox import SandboxFlags, parse_mounts
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output import stdio
from pinfold.cli.output.display import notify
from pinfold.cli.output.hints import mention_full_drives, mention_previews, mention_refusals
from pinfold.model.errors import CapacityError, ConflictError, PinfoldError
from pinfold.sdk.sandbox.options import SandboxOptions
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.api import CONNECTION_LOST, NO_ANSWER
from pinfold.sdk.transport.client import Client

Argv = Annotated[
    list[str], argument("COMMAND", "The program and its arguments, after --. No shell reads them.")
]

_ENDED_BY_CALLER = (129, 130, 141, 143)
"""The codes of SIGHUP, SIGINT, SIGPIPE and SIGTERM. Other high ones, as git's 128, are failures."""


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


def run(
    argv: Argv,
    flags: SandboxFlags,
    command: Annotated[CommandFlags, without("user")],
    attach: Annotated[AttachFlags, without("detach_key")],
) -> int:
    """Run a command in a new sandbox, then remove the sandbox.

    Streams, signals and exit codes are as for `pinfold exec`, and the sandbox's flags as for
    `pinfold create`. If the command fails, a line on stderr names any hosts that were refused.

    What it wrote to a drive is committed by the time this exits, even if the command failed. If
    pinfold itself is killed with SIGKILL, the sandbox stops at its timeout.
    """
    program, options, client = _Program(argv, command, attach), flags.options(), connect()
    options["persistent"] = False
    prepare_engine(flags, client)

    def attempt() -> int:
        with catching_signals() as events:
            mention_waits(client, unless=lambda: not events.empty())
            try:
                with _temporary_sandbox(client, options) as sandbox:
                    mention_previews(sandbox)
                    if command.tty:
                        code = signalled(events) or program.in_terminal(sandbox, may_detach=False)
                    else:
                        code = program.on_our_streams(sandbox, events)
                    if code and code not in _ENDED_BY_CALLER:
                        mention_refusals(sandbox)
                    return code
            except (CapacityError, ConflictError):
                # A signal that came during a refused attempt must end the wait.
                if early := signalled(events):
                    return early
                raise

    exit_code = when_drives_are_free(flags.wait, attempt)
    if 0 < exit_code < 128:  # Higher ones are signals, whose cause is already known.
        mention_full_drives((parse_mounts(flags.mounts) or {}).values(), client)
    return exit_code


def exec_(
    name: Name,
    argv: Argv,
    detach: Annotated[
        bool, option("--detach -d", "Print the command's id and leave it running.")
    ] = False,
    *,
    command: CommandFlags,
    attach: AttachFlags,
) -> int:
    """Run a command in an existing sandbox, resuming it if need be.

    Stdin, stdout and stderr carry exact bytes. Ctrl-C and SIGQUIT are passed on, and a third Ctrl-C
    within 5 seconds kills the command. SIGTERM and SIGHUP are passed on, and it is killed 5 seconds
    later. A sandbox with the default timeout is kept alive while the command runs.

    The exit code is the command's, or else 137 after a timeout or when out of memory, 141 if the
    reader of its output has gone, 127 if there is no such program, 126 if that cannot be run, and
    125 if the sandbox stopped first or Pinfold itself failed.
    """
    program, sandbox = _Program(argv, command, attach), open_sandbox(name, command.user)
    if detach:
        print(program.detached(sandbox))
        return 0
    if command.tty:
        return program.in_terminal(sandbox, may_detach=True)
    with catching_signals() as events:
        return program.on_our_streams(sandbox, events)


class _Program:
    """Runs a program as its flags say: on this process's streams, in a terminal, or detached."""

    def __init__(self, argv: list[str], flags: CommandFlags, attach: AttachFlags) -> None:
        self._argv, self._flags, self._attach = argv, flags, attach
        self._options: dict[str, Any] = {"cwd": flags.cwd, "sudo": flags.sudo}
        self._options |= {"env": gather_env(flags.env, flags.env_files), "timeout": flags.timeout}

    def on_our_streams(self, sandbox: Sandbox, events: SimpleQueue[Event]) -> int:
        stdin = None if self._flags.no_stdin else stdio.stdin_chunks()
        stream = sandbox.stream(self._argv, stdin=stdin, **self._options)
        return run_in_foreground(stream, events, clipboard=self._attach.clipboard)

    def in_terminal(self, sandbox: Sandbox, *, may_detach: bool) -> int:
        from pinfold.cli.foreground import terminal

        started = terminal.start_terminal(sandbox, self._argv, **self._options)
        way_back = terminal.attach_command(sandbox.name, started) if may_detach else None
        stdin = not self._flags.no_stdin
        return terminal.attach_and_report(started, self._attach, way_back, stdin=stdin)

    def detached(self, sandbox: Sandbox) -> str:
        if not self._flags.tty:
            return sandbox.start(self._argv, **self._options).id
        from pinfold.cli.foreground import terminal

        return terminal.start_terminal(sandbox, self._argv, **self._options).id


@contextmanager
def _temporary_sandbox(client: Client, options: SandboxOptions) -> Iterator[Sandbox]:
    """Create a sandbox, and delete it however the block ends.

    It is named here, so that it can be deleted even if the answer to the create is lost.
    """
    name = f"run-{os.urandom(6).hex()}"
    try:
        sandbox = Sandbox.create(name, client=client, **options)
    except (KeyboardInterrupt, PinfoldError) as error:
        if isinstance(error, KeyboardInterrupt) or error.code in (CONNECTION_LOST, NO_ANSWER):
            with suppress(PinfoldError):
                Sandbox.get(name, client=client).delete()
        raise
    try:
        yield sandbox
    finally:
        try:
            sandbox.delete(missing_ok=True)
        except PinfoldError as error:
            if any(not (each.read_only or each.discard) for each in sandbox.info.mounts.values()):
                # Stopping the sandbox commits its drives, which the caller's next step may read.
                raise PinfoldError(
                    f"Could not remove sandbox {name}, so its drives may not be committed yet: "
                    f"{error.message}"
                ) from error
            notify(f"Could not remove sandbox {name}: {error.message}")
