"""`pane ls`, `attach`, `stop` and `rm`."""

from typing import Annotated, Any

import typer

from pinfold.cli.batch import for_each
from pinfold.cli.changes.questions import require_yes
from pinfold.cli.connect import connect
from pinfold.cli.display import complain, print_json, print_table
from pinfold.cli.options import AsJson, Quiet
from pinfold.cli.panes import options
from pinfold.cli.panes.attaching import running_or_resumed, sit
from pinfold.cli.terminal.keys import DEFAULT_DETACH_KEY
from pinfold.cli.terminal.options import Clipboard, DetachKey
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.panes.pane import Pane, find_pane, list_panes
from pinfold.panes.state import State
from pinfold.workspace.transfer.unapplied import UnappliedWorkError


def found(name: str) -> Pane:
    return find_pane(State(), connect(), name)


def ls(as_json: AsJson = False, quiet: Quiet = False) -> None:
    """List the panes on the server, wherever they were started."""
    panes = list_panes(State(), connect())
    if quiet:
        print("".join(f"{pane.name}\n" for pane in panes), end="")
        return
    rows = [_row(pane) for pane in panes]
    if as_json:
        print_json(rows)
        return
    cells = ([str("(elsewhere)" if each is None else each) for each in r.values()] for r in rows)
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
    name: options.Name,
    no_start: Annotated[
        bool, typer.Option("--no-start", help="Fail if the agent is not running.")
    ] = False,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Return to a pane. If its agent has ended, resume the conversation."""
    pane = found(name)
    terminal = pane.terminal() if no_start else running_or_resumed(pane)
    if terminal is None:
        raise NotFoundError(f"The agent has ended. `pinfold pane attach {name}` resumes it.")
    return sit(pane, terminal, clipboard=clipboard, detach_key=detach_key)


def stop(names: options.Names) -> int:
    """Stop panes, and keep their files and conversations."""

    def stop_one(name: str) -> None:
        pane = found(name)
        if terminal := pane.terminal():
            terminal.close()  # It gets a moment to save its conversation.
        pane.sandbox.stop()
        print(name)

    return for_each(names, stop_one)


def rm(
    names: options.Names,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask, but keep panes with unapplied work.")
    ] = False,
    force: options.Force = False,
) -> int:
    """Delete panes, with their files and the means to undo their applies."""

    def remove(name: str) -> None:
        confirm_deletion(pane := found(name), yes=yes, force=force)
        pane.delete()
        print(name)

    return for_each(names, remove)


def confirm_deletion(pane: Pane, *, yes: bool, force: bool) -> bool:
    """Returns whether the user has agreed to lose work. `yes` is not enough for that."""
    if force:
        return True
    kept = f"Pane {pane.name} was kept."
    try:
        pane.require_applied()
    except PinfoldError as error:
        is_sure = isinstance(error, UnappliedWorkError)
        doubt = "" if is_sure else f"{pane.name} may have unapplied work. "
        complain(doubt + error.message)
        require_yes(f"Delete {pane.name}, and lose that work?", otherwise=kept, flag="--force")
        return True
    if yes:
        return False
    require_yes(f"Delete {pane.name}, with its files and conversation?", otherwise=kept)
    # The agent has worked on while the question was open.
    return confirm_deletion(pane, yes=True, force=False)
