"""`shell` and `attach`."""

from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.commands.processes import command_line
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, print_json, print_table
from pinfold.cli.endings import mention_ending
from pinfold.cli.environment import gather_env
from pinfold.cli.terminal.keys import DEFAULT_DETACH_KEY
from pinfold.cli.terminal.launch import attend, start_terminal
from pinfold.cli.terminal.options import Clipboard, Cwd, DetachKey
from pinfold.model.errors import NotFoundError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.terminals.terminal import Terminal, TerminalInfo


def register(app: typer.Typer) -> None:
    for command in (shell, attach):
        app.command()(command)


def shell(
    name: options.Name,
    label: Annotated[
        str | None, typer.Option("--name", metavar="TERMINAL", help="A name to attach to it by.")
    ] = None,
    user: options.AsUser = None,
    sudo: options.Sudo = False,
    cwd: Cwd = None,
    env: options.Env = None,
    env_files: options.EnvFiles = None,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Open a login shell in a sandbox.

    If you detach or lose the connection, it runs on, and `pinfold attach` returns to it.
    """
    variables = gather_env(env, env_files)
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    sandbox = sandbox if user is None else sandbox.as_user(user)
    terminal = start_terminal(sandbox, None, name=label, env=variables, cwd=cwd, sudo=sudo)
    return attend(terminal, name, clipboard=clipboard, detach_key=detach_key)


def attach(
    name: options.Name,
    which: Annotated[
        str | None,
        typer.Argument(metavar="TERMINAL", help="Its name or id. The newest if you give none."),
    ] = None,
    listing: Annotated[
        bool, typer.Option("--list", "-l", help="List the running terminals instead.")
    ] = False,
    as_json: options.AsJson = False,
    user: options.AsUser = None,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Return to a terminal, and get its screen back."""
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    sandbox = sandbox if user is None else sandbox.as_user(user)
    if as_json:
        print_json([terminal.info.raw for terminal in sandbox.terminals.list()])
    elif listing:
        headings = ("ID", "NAME", "USER", "SIZE", "CLIENTS", "PRINTED", "COMMAND")
        print_table(headings, (_row(terminal.info) for terminal in sandbox.terminals.list()))
    else:
        terminal = _named(sandbox, which) if which else _newest(sandbox, user)
        return attend(terminal, name, clipboard=clipboard, detach_key=detach_key)
    return 0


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
    """Never another user's, which could pose as this one's to be typed into."""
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
