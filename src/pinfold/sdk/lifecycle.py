"""The changes to a sandbox that take several calls, in an order that loses no files."""

from contextlib import suppress
from typing import Literal, TypeAlias, get_args

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.api import Api, Call
from pinfold.sdk.link import SANDBOXES, SESSION, SandboxLink
from pinfold.sdk.records import SandboxInfo
from pinfold.sdk.snapshots import SNAPSHOTS, AsyncSnapshot, find_snapshot
from pinfold.sdk.values import Json, present

SnapshotsToDelete: TypeAlias = Literal["automatic", "all", "none"]


async def roll_back(link: SandboxLink, snapshot_id: str) -> AsyncSnapshot | None:
    """Returns the snapshot of the files that the sandbox had."""
    session = await link.refresh()
    before, target = link.info, {"currentSnapshotId": snapshot_id}
    if session.stopped_at:
        await _patch(link, target)
        return await find_snapshot(link.api, before.snapshot_id) if before.snapshot_id else None

    # The stop must save the present files and evict no snapshot, least of all the one asked for.
    # Should this process die before the settings are back, the sandbox only keeps more.
    lifted = present(
        persistent=None if before.persistent else False,
        keepLastSnapshots=before.raw.get("keepLastSnapshots"),
    )
    await _patch(link, {**target, "persistent": True, "keepLastSnapshots": None})
    try:
        stop = Call("POST", f"{SESSION.format(session=session.id)}/stop", body={}, idempotent=True)
        saved = (await link.change(stop)).get("snapshot")
    finally:
        if lifted:
            with link.api.backend.shielded():
                await _patch(link, lifted)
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
    query = {"deleteOrphanSnapshots": snapshots == "all"}
    try:
        await link.change(Call("DELETE", link.path, query, idempotent=missing_ok))
    except NotFoundError:
        if not missing_ok:
            raise
        return  # Whoever deleted it chose what became of its snapshots.
    if snapshots == "automatic" and link.info.snapshot_id:
        await _delete_automatic_snapshots(link.api, link.info)


async def _delete_automatic_snapshots(api: Api, deleted: SandboxInfo) -> None:
    """The API deletes all of a sandbox's snapshots or none, so these go one by one."""
    # Snapshots are listed by name, and other sandboxes may have had it before, or have it now.
    doomed = [
        AsyncSnapshot(api, raw)
        async for raw in api.pages(SNAPSHOTS, "snapshots", {"name": deleted.name})
        if (raw["creationMethod"], raw["status"]) == ("automatic", "created")
        and raw["createdAt"] >= deleted.raw["createdAt"]
    ]
    if not doomed:
        return
    in_use = set()
    async for other in api.pages(SANDBOXES, "sandboxes", {}):
        in_use.add(other.get("currentSnapshotId"))
        if other["name"] == deleted.name:
            doomed = [each for each in doomed if each.info.raw["createdAt"] < other["createdAt"]]
    for snapshot in doomed:
        if snapshot.id not in in_use:
            with suppress(NotFoundError):
                await snapshot.delete()


async def _patch(link: SandboxLink, body: Json) -> None:
    await link.change(Call("PATCH", link.path, body=body, idempotent=True))
