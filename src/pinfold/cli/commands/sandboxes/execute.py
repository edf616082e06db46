"""The `exec` command runs a program in an existing sandbox."""

from typing import TYPE_CHECKING, Annotated

from pinfold.cli.commands.sandboxes.program import Argv, CommandFlags, Program
from pinfold.cli.connect import connect
from pinfold.cli.foreground.command import catching_signals
from pinfold.cli.options.common import Name
from pinfold.cli.options.declare import option
from pinfold.cli.options.terminal import AttachFlags
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.facade import blocking_api

if TYPE_CHECKING:
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox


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
    program = Program(argv, command, attach)
    link = finish(SandboxLink.find(blocking_api(connect()), name))
    if link.raw["status"] != "running":
        from pinfold.cli.output.hints import mention_ending

        mention_ending(_sandbox(link))
    if command.user is not None:
        link = link.for_user(command.user)
    if detach:
        print(program.detached(_sandbox(link)))
        return 0
    if command.tty:
        return program.in_terminal(_sandbox(link), may_detach=True)
    with catching_signals() as events:
        return program.on_our_streams(link, events)


def _sandbox(link: SandboxLink) -> "Sandbox":
    """Make a whole `Sandbox`, whose import a plain command can do without."""
    from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox

    return Sandbox(AsyncSandbox(link))
