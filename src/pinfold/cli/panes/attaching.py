"""Starting a pane's agent in a terminal, and sitting at it."""

from pinfold.cli.display import complain
from pinfold.cli.endings import mention_ending
from pinfold.cli.terminal.launch import attend, start_terminal
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.panes import launcher
from pinfold.panes.pane import TERMINAL, Pane
from pinfold.sdk.terminals.terminal import Terminal


def launch(pane: Pane, argv: list[str]) -> Terminal:
    """The sandbox's timeout is the pane's idle time."""
    sandbox = pane.sandbox
    return start_terminal(sandbox, argv, name=TERMINAL, keep_alive=sandbox.info.timeout)


def running_or_resumed(pane: Pane) -> Terminal:
    pane.require_finished()
    if terminal := pane.terminal():
        return terminal
    mention_ending(pane.sandbox)
    pane.require_agent()
    try:
        return launch(pane, launcher.RESUME)
    except ConflictError:
        pane.sandbox.refresh()
        if terminal := pane.terminal():  # Another client was quicker.
            return terminal
        raise


def sit(pane: Pane, terminal: Terminal, *, clipboard: bool, detach_key: str) -> int:
    back = f"pinfold pane attach {pane.name}"
    try:
        code = attend(terminal, pane.name, clipboard=clipboard, detach_key=detach_key, way_in=back)
    except NotFoundError:
        raise NotFoundError(f"Pane {pane.name} was deleted or replaced.") from None
    command = terminal.info.command
    if command.exit_code is not None and not command.exit_reason:
        complain(f"`pinfold pane apply {pane.name}` takes its changes, and `{back}` resumes it.")
    return code
