"""A snapshot holds a sandbox's files as they were at one moment."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Final, final

from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.session import SANDBOXES
from pinfold.sdk.storage.archives import Archive, receive_archive, send_archive
from pinfold.sdk.transport.api import PAGE_SIZE, Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import (
    Facade,
    iterated_as,
    method,
    mirrored,
    static,
    waited,
    waited_as,
)
from pinfold.sdk.values import Json, segment

SNAPSHOTS = "/v2/sandboxes/snapshots"
_SNAPSHOT_EXTRAS = "/pinfold/v1/snapshots"


@dataclass(frozen=True, kw_only=True)
class SnapshotInfo(Record):
    """Describes a snapshot, as the server knows it."""

    id: str
    status: str
    """Its state: `created` or `deleted`."""
    origin: Annotated[str, Wire("creationMethod")]
    """How it was made: `manual`, `automatic` (as a persistent sandbox stopped) or `imported`."""
    sandbox: Annotated[str | None, Wire("sourceSandboxName")]
    """The name of the sandbox that it was taken of."""
    label: Annotated[str | None, Wire("pinfoldLabel")] = None
    """The text that was given to `sandbox.snapshot`."""
    parent_id: str | None
    image: str
    size: Annotated[int, Wire("sizeBytes")]
    """Its size in bytes, without the image."""
    memory_size: Annotated[int | None, Wire("pinfoldMemoryBytes")] = None
    """The part of that which its saved processes take, if it has any."""
    created_at: datetime
    expires_at: datetime | None
    """When it will be deleted, or None for never. Each use of the snapshot postpones this."""


@final
class AsyncSnapshot:
    """A snapshot holds a sandbox's files at one moment, perhaps its processes, no drives."""

    def __init__(self, api: Api, raw: Json) -> None:
        self._api = api
        self._info = parse(SnapshotInfo, raw)

    @staticmethod
    async def get(snapshot_id: str, *, client: Client | None = None) -> "AsyncSnapshot":
        """Find a snapshot. One that was deleted is still found for a time, with that status."""
        return await find_snapshot(Api.of(client), snapshot_id)

    @staticmethod
    async def list(
        *, sandbox: str | None = None, deleted: bool = False, client: Client | None = None
    ) -> AsyncGenerator["AsyncSnapshot", None]:
        """List the project's snapshots, or those taken under one sandbox's name, newest first.

        With `deleted`, the list also has those that were deleted or have expired.
        """
        api = Api.of(client)
        name = None if sandbox is None else segment(sandbox)  # An empty one would match them all.
        query = {"name": name, "pinfoldStatus": None if deleted else "created"}
        async for raw in api.pages(SNAPSHOTS, "snapshots", query):
            # The server's filter only saves requests: a server may ignore it.
            if deleted or raw["status"] != "deleted":
                yield AsyncSnapshot(api, raw)

    @staticmethod
    async def import_archive(archive: Archive, *, client: Client | None = None) -> "AsyncSnapshot":
        """Make a new snapshot from what `export` wrote, given as a path or a binary file.

        An import from a pipe is not retried.
        """
        api = Api.of(client)
        answer = await send_archive(api, f"{_SNAPSHOT_EXTRAS}/import", archive)
        return AsyncSnapshot(api, answer["snapshot"])

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def info(self) -> SnapshotInfo:
        """The snapshot's description, as of the last answer from the server."""
        return self._info

    def __repr__(self) -> str:
        return f"<AsyncSnapshot {self.id} {self._info.status}>"

    async def tree(self) -> Sequence[SnapshotInfo]:
        """List its whole family, deleted ones too: each snapshot, then its descendants by age."""
        # The API's own tree gives one line of descent, and only some of the branches off it.
        query = {"pinfoldFamilyOf": self.id, "sortOrder": "asc"}
        pages = self._api.pages(SNAPSHOTS, "snapshots", query)
        known = {raw["id"]: parse(SnapshotInfo, raw) async for raw in pages}
        children = defaultdict(list)
        for each in known.values():
            children[each.parent_id].append(each)
        root = known.get(self.id, self._info)
        while root.parent_id in known:
            root = known[root.parent_id]
        # The server may have dropped an ancestor's record. Its children are still one family.
        pending = children[root.parent_id][::-1] if root.parent_id else [root]
        family = []
        while pending:
            family.append(pending.pop())
            pending += reversed(children[family[-1].id])
        return family

    async def export(self, destination: Archive) -> None:
        """Write an archive of it, with its image, to a path or a binary file.

        A path gets mode 0o600, and is replaced only once all of the archive is on the disk.
        """
        call = Call("GET", f"{_SNAPSHOT_EXTRAS}/{segment(self.id)}/export")
        await receive_archive(self._api, call, destination)

    async def delete(self, *, when_unused: bool = False) -> None:
        """Delete the snapshot. A stopped sandbox that needs it can then no longer resume.

        With `when_unused`, the server keeps it for as long as some sandbox would resume from it.
        """
        query = {"whenUnused": when_unused or None}
        call = Call("DELETE", f"{SNAPSHOTS}/{segment(self.id)}", query, idempotent=True)
        self._info = parse(SnapshotInfo, (await self._api.json(call))["snapshot"])


def _snapshot(inner: AsyncSnapshot) -> "Snapshot":
    return Snapshot(inner)


@final
class Snapshot(Facade[AsyncSnapshot]):
    """A snapshot holds a sandbox's files at one moment, without its drives or its processes."""

    get = static(waited_as(_snapshot, AsyncSnapshot.get))
    list = static(iterated_as(_snapshot, AsyncSnapshot.list))
    import_archive = static(waited_as(_snapshot, AsyncSnapshot.import_archive))

    id: Final[str] = mirrored(AsyncSnapshot.id)
    info: Final[SnapshotInfo] = mirrored(AsyncSnapshot.info)

    tree = method(waited(AsyncSnapshot.tree))
    export = method(waited(AsyncSnapshot.export))
    delete = method(waited(AsyncSnapshot.delete))


async def find_snapshot(api: Api, snapshot_id: str) -> AsyncSnapshot:
    answer = await api.json(Call("GET", f"{SNAPSHOTS}/{segment(snapshot_id)}"))
    return AsyncSnapshot(api, answer["snapshot"])


async def sandboxes_resuming(api: Api, snapshot_ids: Sequence[str]) -> dict[str, list[str]]:
    """Map each of the ids to the names of the sandboxes that would resume from that snapshot."""
    names: dict[str, list[str]] = {each: [] for each in snapshot_ids}
    distinct = [*names]
    for start in range(0, len(distinct), PAGE_SIZE):
        batch = distinct[start : start + PAGE_SIZE]
        async for raw in api.pages(SANDBOXES, "sandboxes", {"pinfoldSnapshotId": batch}):
            if raw.get("currentSnapshotId") in batch:
                names[raw["currentSnapshotId"]].append(raw["name"])
    return names


def id_of(snapshot: Snapshot | AsyncSnapshot | str) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.id
