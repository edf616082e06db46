"""Stops `rm` commands from deleting the unapplied work of a pane or an agent run."""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.model.errors import PinfoldError
from pinfold.model.protocol.work_marks import PANE_TAG, may_hold_work, run_id_of
from pinfold.sdk.sandbox.sync_sandbox import Sandbox

_CODE = "unapplied_work"


def require_no_work_in_snapshot(snapshot_id: str, sandbox: Sandbox) -> None:
    """Raise if the snapshot is the only copy of a stopped pane's or agent run's files."""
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
    """Turn any failure of a check for unapplied work into a refusal to delete.

    The refusal is never a `NotFoundError`, which a caller might take for a missing sandbox.
    """
    try:
        yield
    except PinfoldError as error:
        message = f"{describe_risk(name, error)} To delete it anyway, add --force."
        raise PinfoldError(message, code=_CODE) from error


def describe_risk(name: str, error: PinfoldError) -> str:
    """Explain a failed check for unapplied work, which either found some or could not tell."""
    from pinfold.workspace.transfer.unapplied import UnappliedWorkError  # It is slow to import.

    is_sure = isinstance(error, UnappliedWorkError)
    return error.message if is_sure else f"{name} may have unapplied work. {error.message}"
