"""The `shell` and `attach` commands open a terminal in a sandbox, and return to one."""

from typing import Annotated

from pinfold.cli.commands.sandboxes.processes import command_line
from pinfold.cli.commands.sandboxes.shared import open_sandbox
from pinfold.cli.foreground.terminal import attach_and_report, attach_command, start_terminal
from pinfold.cli.options.common import AsJson, AsUser, Cwd, Env, EnvFiles, Name, Sudo
from pinfold.cli.options.declare import argument, option
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output.display import ago, print_records
from pinfold.model.errors import NotFoundError
from pinfold.model.io.variables import gather_env
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.terminals.terminal import Terminal, TerminalInfo


def shell(
    name: Name,
    label: Annotated[
        str | None, option("--name TERMINAL", "Name the terminal, for `pinfold attach`.")
    ] = None,
    user: AsUser = None,
    sudo: Sudo = False,
    cwd: Cwd = None,
    env: Env = None,
    env_files: EnvFiles = None,
    *,
    flags: AttachFlags,
) -> int:
    """Open a login shell in a sandbox.

    If you detach or lose the connection, it runs on, and `pinfold attach` returns to it.
    """
    variables = gather_env(env, env_files)
    sandbox = open_sandbox(name, user)
    terminal = start_terminal(sandbox, None, name=label, env=variables, cwd=cwd, sudo=sudo)
    return attach_and_report(terminal, flags, attach_command(name, terminal))


def attach(
    name: Name,
    which: Annotated[
        str | None, argument("TERMINAL", "The terminal's name or id. By default, your newest.")
    ] = None,
    listing: Annotated[bool, option("--list -l", "List the running terminals instead.")] = False,
    as_json: AsJson = False,
    user: AsUser = None,
    *,
    flags: AttachFlags,
) -> int:
    """Return to a terminal, and get its screen back."""
    sandbox = open_sandbox(name, user)
    if listing or as_json:
        headings = ("ID", "NAME", "USER", "SIZE", "CLIENTS", "PRINTED", "COMMAND")
        print_records((each.info for each in sandbox.terminals.list()), headings, _row, as_json)
        return 0
    terminal = _named(sandbox, which) if which else _newest(sandbox, user)
    return attach_and_report(terminal, flags, attach_command(name, terminal))


def _named(sandbox: Sandbox, which: str) -> Terminal:
    try:
        return sandbox.terminals.get(which)
    except NotFoundError as error:
        advice = f"`pinfold attach {sandbox.name} --list` shows those that are running."
        namesakes = (each.info for each in sandbox.terminals.list() if each.info.name == which)
        if owner := next(filter(None, (info.command.user for info in namesakes)), None):
            advice = f"The user {owner} has one of that name: add `-u {owner}`. {advice}"
        raise NotFoundError(f"{error.message} {advice}") from None


def _newest(sandbox: Sandbox, user: str | None) -> Terminal:
    """Find the caller's newest terminal. Skip other users', which could capture what is typed."""
    running = list(sandbox.terminals.list())
    if mine := [terminal for terminal in running if user or terminal.info.raw["own"]]:
        return mine[0]
    advice = (
        f"`pinfold attach {sandbox.name} --list` shows those of other users."
        if running
        else f"`pinfold shell {sandbox.name}` starts one."
    )
    raise NotFoundError(f"You have no running terminal in sandbox {sandbox.name}. {advice}")


def _row(info: TerminalInfo) -> tuple[str, ...]:
    return (
        info.command.id,
        info.name or "",
        info.command.user or "",
        "{}x{}".format(*info.size),
        str(info.clients),
        ago(info.last_output_at) if info.last_output_at else "",
        command_line(info.command),
    )
