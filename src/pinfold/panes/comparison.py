"""Compares panes: what each has changed, and whether a test passes there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

from pinfold.model.errors import PinfoldError
from pinfold.panes.pane import Pane, Status
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.transfer import Changes

_AT_ONCE = 16


@dataclass
class PaneResult:
    """Holds what the comparison found for one pane, or the error that cut it short."""

    pane: Pane
    status: Status | None = None
    changes: Changes | None = None
    test: setup_commands.CommandSummary | None = None
    error: str | None = None


def compare(panes: Sequence[Pane], test: str | None, timeout: timedelta) -> list[PaneResult]:
    """Examine the panes in parallel. A failure becomes that pane's `error`, and the rest go on."""

    def examine(pane: Pane) -> PaneResult:
        result = PaneResult(pane)
        try:
            result.status, _ = pane.status()
            # Read the changes first, since what the test writes is not the agent's work.
            result.changes = pane.link().changes(pane.awake())
            if test:
                sandbox, cwd = pane.awake(timeout), pane.link().directory
                result.test = setup_commands.run(sandbox, test, cwd=cwd, timeout=timeout)
        except PinfoldError as error:
            result.error = error.message
        return result

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        return list(pool.map(examine, panes))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
