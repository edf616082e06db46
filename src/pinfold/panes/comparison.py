"""What several panes changed, and how each fares in a test."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from pinfold.model.errors import PinfoldError
from pinfold.panes import setup_commands
from pinfold.panes.agents import WORKSPACE
from pinfold.panes.pane import Pane, Status
from pinfold.workspace.transfer import Changes

_AT_ONCE = 16


@dataclass
class Entrant:
    pane: Pane
    status: Status | None = None
    changes: Changes | None = None
    test: setup_commands.Ran | None = None
    error: str | None = None


def compare(panes: Sequence[Pane], test: str | None, timeout: timedelta) -> list[Entrant]:
    """One pane's failure is its own row's `error`."""

    def judge(pane: Pane) -> Entrant:
        entrant = Entrant(pane)
        try:
            entrant.status, _ = pane.status()
            # Before the test, whose leavings are not the agent's work.
            entrant.changes = pane.link().changes(pane.awake())
            if test:
                sandbox = pane.awake(timeout)
                entrant.test = setup_commands.run(sandbox, test, cwd=WORKSPACE, timeout=timeout)
        except PinfoldError as error:
            entrant.error = error.message
        return entrant

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(judge, panes))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
