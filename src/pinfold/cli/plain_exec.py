"""`pinfold exec` without a terminal. Scripts run it often, so it does without Typer."""

from pinfold.cli import stdio
from pinfold.cli.attached import catching_signals, stand_in
from pinfold.cli.connect import connect
from pinfold.cli.environment import gather_env
from pinfold.sdk.commands.command import Output
from pinfold.sdk.sandbox.runner import CommandRunner
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.facade import blocking_api, entered_as


def plain_exec(
    name: str,
    argv: list[str],
    *,
    env: list[str] | None = None,
    env_files: list[str] | None = None,
    cwd: str | None = None,
    user: str | None = None,
    timeout: str | None = None,
    sudo: bool = False,
    no_stdin: bool = False,
    clipboard: bool = False,
) -> int:
    """Its options come from Typer or from `shortcut`."""
    variables = gather_env(env, env_files)
    link = _link_to(name)
    runner = CommandRunner(link if user is None else link.for_user(user))
    with catching_signals() as events:
        stdin = None if no_stdin else stdio.stdin_chunks()
        stream = entered_as(Output, runner.stream)(
            argv, stdin=stdin, env=variables, cwd=cwd, sudo=sudo, timeout=timeout
        )
        return stand_in(stream, events, clipboard=clipboard)


def _link_to(name: str) -> SandboxLink:
    """Not a `Sandbox`, which imports the rest of the SDK."""
    link = finish(SandboxLink.find(blocking_api(connect()), name))
    if link.info.status != "running":
        from pinfold.cli.endings import mention_ending
        from pinfold.sdk.sandbox.sandbox import AsyncSandbox
        from pinfold.sdk.sandbox.sync import Sandbox

        mention_ending(Sandbox(AsyncSandbox(link)))
    return link
