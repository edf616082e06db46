"""Keeping a command that deletes from throwing away a pane's or an agent run's work."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.model.errors import PinfoldError
from pinfold.model.work import PANE_TAG, may_hold_work, run_id_of
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.transport.client import Client

_CODE = "unapplied_work"


def require_no_unapplied_work(sandbox: Sandbox, client: Client) -> None:
    """Raises if deleting the sandbox may lose work. Only the machine that started it can tell."""
    info = sandbox.info
    has_no_files = info.status in ("stopped", "failed") and info.snapshot_id is None
    if has_no_files or info.status == "pending" or not may_hold_work(info.name, info.tags):
        return
    # These take long to import, and most sandboxes are neither.
    with refusing_to_lose_work(info.name):
        if PANE_TAG in info.tags:
            from pinfold.panes.pane import find_pane
            from pinfold.panes.state import State

            find_pane(State(), client, info.name).require_applied()
        else:
            from pinfold.cli.agent.directory import require_delivered, run_in

            require_delivered(run_in(sandbox), sandbox)


def require_no_work_in_snapshot(snapshot_id: str, sandbox: Sandbox) -> None:
    """Raises if the snapshot is all that a stopped pane or run has of its files."""
    info = sandbox.info
    is_needed = info.snapshot_id == snapshot_id and info.status != "running"
    if is_needed and may_hold_work(info.name, info.tags):
        whose = "a pane" if PANE_TAG in info.tags else f"agent run {run_id_of(info.name)}"
        raise PinfoldError(
            f"{snapshot_id} holds the files of {info.name}, which is the sandbox of {whose} and "
            "may have unapplied work. To delete it anyway, add --force.",
            code=_CODE,
        )


@contextmanager
def refusing_to_lose_work(name: str) -> Iterator[None]:
    """Turns any failure of a check for work into a refusal, which is never a `NotFoundError`."""
    from pinfold.workspace.transfer.unapplied import UnappliedWorkError

    try:
        yield
    except PinfoldError as error:
        is_sure = isinstance(error, UnappliedWorkError)
        doubt = "" if is_sure else f"{name} may have unapplied work. "
        message = f"{doubt}{error.message} To delete it anyway, add --force."
        raise PinfoldError(message, code=_CODE) from error
