"""The changes to a sandbox that take several calls, in an order that loses no files."""

from typing import Literal, TypeAlias, get_args

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.session import SESSION, SandboxLink
from pinfold.sdk.storage.snapshots import AsyncSnapshot, find_snapshot
from pinfold.sdk.transport.api import Call
from pinfold.sdk.values import Json

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]


async def roll_back(link: SandboxLink, snapshot_id: str) -> AsyncSnapshot | None:
    """Returns the snapshot of the files that the sandbox had."""
    session = await link.refresh()
    before, target = link.info, {"currentSnapshotId": snapshot_id}
    if session.stopped_at:
        await _patch(link, target)
        return await find_snapshot(link.api, before.snapshot_id) if before.snapshot_id else None

    # The stop must save the present files. Should this process die before the setting is back,
    # the sandbox only keeps more.
    await _patch(link, {**target, "persistent": True})
    try:
        stop = Call("POST", f"{SESSION.format(session=session.id)}/stop", body={}, idempotent=True)
        saved = (await link.change(stop)).get("snapshot")
    finally:
        if not before.persistent:
            with link.api.backend.shielded():
                await _patch(link, {"persistent": False})
    return AsyncSnapshot(link.api, saved) if saved else None


async def require_files_to_fork(link: SandboxLink, *, live: bool) -> None:
    """Or the server would give a bare image, which nobody who forks is after."""
    session = await link.refresh()
    if link.info.snapshot_id is None and (session.stopped_at or not live):
        what = "has stopped and left no files" if session.stopped_at else "has no snapshot"
        raise InvalidRequestError(f"Sandbox {link.info.name} {what} to fork.")


async def delete_sandbox(
    link: SandboxLink, *, snapshots: SnapshotsToDelete, missing_ok: bool
) -> None:
    if snapshots not in get_args(SnapshotsToDelete):
        raise InvalidRequestError(f"snapshots is 'automatic', 'all' or 'none', not {snapshots!r}.")
    query = {
        "deleteOrphanSnapshots": snapshots == "all",
        "deleteAutomaticSnapshots": snapshots == "automatic",
    }
    try:
        await link.change(Call("DELETE", link.path, query, idempotent=missing_ok))
    except NotFoundError:
        if not missing_ok:
            raise


async def _patch(link: SandboxLink, body: Json) -> None:
    await link.change(Call("PATCH", link.path, body=body, idempotent=True))
