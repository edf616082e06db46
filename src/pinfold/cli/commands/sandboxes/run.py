"""The `run` command runs a program in a sandbox that lasts only as long as the program does."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from pinfold.cli.commands.sandboxes.program import Argv, CommandFlags, Program
from pinfold.cli.commands.sandboxes.shared import when_drives_are_free
from pinfold.cli.connect import connect, mention_waits
from pinfold.cli.foreground.command import catching_signals, signalled
from pinfold.cli.options.declare import without
from pinfold.cli.options.engine import prepare_engine
from pinfold.cli.options.sandbox import SandboxFlags, parse_mounts
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output.display import notify
from pinfold.cli.output.hints import mention_full_drives, mention_previews, mention_refusals
from pinfold.model.errors import CapacityError, ConflictError, PinfoldError
from pinfold.sdk.sandbox.options import SandboxOptions
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.api import CONNECTION_LOST, NO_ANSWER
from pinfold.sdk.transport.client import Client

_ENDED_BY_CALLER = (129, 130, 141, 143)
"""The codes of SIGHUP, SIGINT, SIGPIPE and SIGTERM. Other high ones, as git's 128, are failures."""


def run(
    argv: Argv,
    flags: Annotated[SandboxFlags, without("idle", "pausable")],
    command: Annotated[CommandFlags, without("user")],
    attach: Annotated[AttachFlags, without("detach_key")],
) -> int:
    """Run a command in a new sandbox, then remove the sandbox.

    Streams, signals and exit codes are as for `pinfold exec`, and the sandbox's flags as for
    `pinfold create`. If the command fails, a line on stderr names any hosts that were refused.

    What it wrote to a drive is committed by the time this exits, even if the command failed. If
    pinfold itself is killed with SIGKILL, the sandbox stops at its timeout.
    """
    program, options, client = Program(argv, command, attach), flags.options(), connect()
    options["persistent"] = False
    prepare_engine(flags.engine, flags.image or flags.runtime, client)

    def attempt() -> int:
        with catching_signals() as events:
            mention_waits(client, unless=lambda: not events.empty())
            try:
                with _temporary_sandbox(client, options) as sandbox:
                    mention_previews(sandbox)
                    if command.tty:
                        code = signalled(events) or program.in_terminal(sandbox, may_detach=False)
                    else:
                        code = program.on_our_streams(sandbox._inner._link, events)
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
