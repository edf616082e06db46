"""These commands list, attach to, stop and delete panes."""

from typing import Annotated, Any

from pinfold.cli.changes.options import Force, YesUnlessUnapplied
from pinfold.cli.changes.unapplied import describe_risk
from pinfold.cli.connect import connect
from pinfold.cli.foreground.terminal import attach_and_report, start_terminal
from pinfold.cli.options.common import AsJson, Quiet
from pinfold.cli.options.declare import argument, option
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output.display import notify, print_json, print_names, print_table
from pinfold.cli.output.hints import mention_ending
from pinfold.cli.output.outcome import for_each
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.panes import launcher, logins
from pinfold.panes.pane import TERMINAL, Pane, find_pane, list_panes
from pinfold.sdk.terminals.terminal import Terminal
from pinfold.workspace.projects.store import LocalStore

PaneName = Annotated[str, argument("NAME", "The name of the pane.")]
PaneNames = Annotated[list[str], argument("NAME", "The names of the panes.")]


def get_pane(name: str) -> Pane:
    return find_pane(LocalStore(), connect(), name)


def ls(as_json: AsJson = False, quiet: Quiet = False) -> None:
    """List the panes on the server, wherever they were started.

    Each is working, waiting, exited, stopped, starting or missing.
    """
    panes = list_panes(LocalStore(), connect())
    if quiet:
        print_names(pane.name for pane in panes)
        return
    rows = [_row(pane) for pane in panes]
    if as_json:
        print_json(rows)
        return
    cells = (["(elsewhere)" if each is None else each for each in row.values()] for row in rows)
    print_table(("NAME", "AGENT", "STATUS", "ATTACHED", "DIRECTORY"), cells)


def _row(pane: Pane) -> dict[str, Any]:
    status, clients = pane.status()
    root = pane.record.root if pane.record else None
    return {
        "name": pane.name,
        "agent": pane.agent,
        "status": status,
        "attached": clients,
        "root": root,
    }


def attach(
    name: PaneName,
    no_start: Annotated[bool, option("--no-start", "Fail if the agent is not running.")] = False,
    *,
    flags: AttachFlags,
) -> int:
    """Return to a pane. If its agent has ended, resume the conversation."""
    pane = get_pane(name)
    terminal = pane.terminal() if no_start else _running_or_resumed(pane)
    if terminal is None:
        raise NotFoundError(f"The agent has ended. `pinfold pane attach {name}` resumes it.")
    return attach_to_agent(pane, terminal, flags)


def stop(names: PaneNames) -> int:
    """Stop panes, and keep their files and conversations."""

    def stop_one(name: str) -> None:
        pane = get_pane(name)
        if terminal := pane.terminal():
            terminal.close()  # The agent gets a moment to save its conversation.
        pane.sandbox.stop()
        print(name)

    return for_each(names, stop_one)


def rm(names: PaneNames, yes: YesUnlessUnapplied = False, force: Force = False) -> int:
    """Delete panes, with their files. Their applies can then no longer be undone."""

    def remove(name: str) -> None:
        confirm_deletion(pane := get_pane(name), yes=yes, force=force)
        pane.delete()
        print(name)

    return for_each(names, remove)


def confirm_deletion(pane: Pane, *, yes: bool, force: bool) -> bool:
    """Ask before deleting a pane, and raise on a no. Return whether unapplied work may be lost."""
    if force:
        return True
    kept = f"Pane {pane.name} was kept."
    try:
        pane.require_applied()
    except PinfoldError as error:
        notify(describe_risk(pane.name, error))
        require_yes(f"Delete {pane.name}, and lose that work?", otherwise=kept, flag="--force")
        return True
    if yes:
        return False
    require_yes(f"Delete {pane.name}, with its files and conversation?", otherwise=kept)
    # Check again, since the agent may have changed files while the question was open.
    return confirm_deletion(pane, yes=True, force=False)


def launch_agent(pane: Pane, argv: list[str]) -> Terminal:
    """Start the agent in a terminal. The sandbox stops after a `timeout` with the terminal idle."""
    sandbox = pane.sandbox
    logins.bring_up_to_date(LocalStore(), connect(), pane.agent, sandbox)
    return start_terminal(sandbox, argv, name=TERMINAL, keep_alive=sandbox.info.timeout)


def _running_or_resumed(pane: Pane) -> Terminal:
    pane.require_finished()
    if terminal := pane.terminal():
        return terminal
    mention_ending(pane.sandbox)
    pane.require_agent()
    try:
        return launch_agent(pane, launcher.RESUME)
    except ConflictError:
        pane.sandbox.refresh()
        if terminal := pane.terminal():  # Another client was quicker.
            return terminal
        raise


def attach_to_agent(pane: Pane, terminal: Terminal, flags: AttachFlags) -> int:
    """Attach to the agent's terminal, and say what to do next if the agent exits."""
    back = f"pinfold pane attach {pane.name}"
    try:
        code = attach_and_report(terminal, flags, back)
    except NotFoundError:
        raise NotFoundError(f"Pane {pane.name} was deleted or replaced.") from None
    command = terminal.info.command
    reason = command.exit_reason
    if command.exit_code and (notice := logins.failure_notice(pane.agent, pane.sandbox)):
        notify(notice)
    if command.exit_code is not None and (not reason or reason.code == "needs_microvm"):
        notify(f"`pinfold pane apply {pane.name}` takes its changes, and `{back}` resumes it.")
    return code
