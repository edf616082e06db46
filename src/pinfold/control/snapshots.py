"""Snapshots in the catalog: adding, finding, evicting and deleting them."""

from dataclasses import dataclass
from typing import Literal

from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.monitoring.notices import News
from pinfold.model.errors import NotFoundError, SandboxStoppedError
from pinfold.model.records import Page, PageRequest, Sandbox, Session, Snapshot, new_id
from pinfold.model.units import now_ms

_SIBLINGS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class SavedFiles:
    """A sealed volume that is about to become a snapshot."""

    volume: str
    size_bytes: int
    method: Literal["automatic", "manual"]
    expiration_ms: int | None


@dataclass(frozen=True, slots=True)
class TreeNode:
    snapshot: Snapshot
    siblings: list[Snapshot]
    has_more_siblings: bool


class Snapshots:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._rows = context.catalog.read.snapshots

    def find(self, project: str, snapshot_id: str) -> Snapshot | None:
        return self._rows.first(id=snapshot_id, project=project)

    def get(self, project: str, snapshot_id: str) -> Snapshot:
        if found := self.find(project, snapshot_id):
            return found
        raise NotFoundError(f"There is no snapshot {snapshot_id!r}. See `pinfold snapshot ls`.")

    def usable(self, project: str, snapshot_id: str) -> Snapshot:
        found = self.find(project, snapshot_id)
        if found is None or found.volume is None:
            what = "has expired or been deleted" if found else "does not exist"
            raise SandboxStoppedError(
                f"The snapshot {snapshot_id!r} {what}. `pinfold snapshot ls` shows the others.",
                code="snapshot_not_found",
            )
        return found

    def page(self, project: str, sandbox: str | None, page: PageRequest) -> Page[Snapshot]:
        named = {"sandbox_name": sandbox} if sandbox else {}
        return self._rows.page(page, project=project, **named)

    def tree(
        self, project: str, snapshot_id: str, *, limit: int, ancestors: bool
    ) -> tuple[TreeNode, Page[TreeNode]]:
        """The snapshot's own node, and those that follow it. Downwards, the newest child leads."""
        line = [self.get(project, snapshot_id)]
        while len(line) <= limit + 1:
            last = line[-1]
            step = self._parent(last) if ancestors else self._children(last.id, 1).items
            if not step:
                break
            line += step
        anchor, *nodes = map(self._node, line[: limit + 1])
        return anchor, Page(nodes, line[limit].id if len(line) > limit + 1 else None)

    async def delete(self, project: str, snapshot_id: str) -> Snapshot:
        snapshot = self.get(project, snapshot_id)
        await self._context.commit(lambda tables, news: mark_deleted(tables, news, snapshot))
        await self._context.reclaimer.release([snapshot.volume])
        return self.get(project, snapshot_id)

    def record(
        self, tables: Tables, news: News, session: Session, saved: SavedFiles
    ) -> tuple[Snapshot, tuple[str | None, ...]]:
        """Within a transaction: add a session's snapshot. Also returns the volumes it evicted."""
        sandbox, now = tables.sandboxes.one(id=session.sandbox_id), now_ms()
        keep = sandbox.config.keep_last
        choices = saved.expiration_ms, keep and keep.expiration_ms, self._expiration(sandbox)
        snapshot = Snapshot(
            id=new_id("snap"),
            project=session.project,
            sandbox_id=sandbox.id,
            sandbox_name=sandbox.name,
            session_id=session.id,
            parent_id=session.parent_snapshot_id,
            method=saved.method,
            region=session.region,
            image_name=session.image_name,
            image_digest=session.image_digest,
            volume=saved.volume,
            size_bytes=saved.size_bytes,
            expiration_ms=next(each for each in choices if isinstance(each, int)),
            created_at=now,
            updated_at=now,
            last_used_at=now,
            engine=session.engine,
        )
        tables.snapshots.insert(snapshot)
        news.append(notices.of_snapshot("snapshot.created", snapshot))
        # Only a snapshot that was asked for overrules a rollback.
        rolled_back = session.rolled_back and saved.method != "manual"
        if not rolled_back:
            make_current(tables, sandbox, snapshot)
        tables.sessions.update(
            session.id, latest_snapshot_id=snapshot.id, rolled_back=rolled_back, updated_at=now
        )
        return snapshot, self._evict(tables, news, sandbox)

    def delete_orphans(
        self, tables: Tables, news: News, sandbox: Sandbox
    ) -> tuple[str | None, ...]:
        """Those that a removed sandbox made and no other uses. Returns their volumes."""
        return self._delete_unused(tables, news, _live_snapshots(tables, sandbox))

    def _delete_unused(
        self, tables: Tables, news: News, snapshots: list[Snapshot]
    ) -> tuple[str | None, ...]:
        unused = [
            each
            for each in snapshots
            # A sandbox that is starting from it has no row yet.
            if not self._context.reclaimer.is_pinned(each.id)
            and not tables.sandboxes.first(snapshot_id=each.id)
        ]
        for snapshot in unused:
            mark_deleted(tables, news, snapshot)
        return tuple(snapshot.volume for snapshot in unused)

    def _evict(self, tables: Tables, news: News, sandbox: Sandbox) -> tuple[str | None, ...]:
        if (keep := sandbox.config.keep_last) is None:
            return ()
        excess = _live_snapshots(tables, sandbox)[: -keep.count]
        if keep.delete_evicted:
            return self._delete_unused(tables, news, excess)
        for snapshot in excess:
            if snapshot.expiration_ms == keep.expiration_ms:
                tables.snapshots.update(snapshot.id, expiration_ms=self._expiration(sandbox))
        return ()

    def _expiration(self, sandbox: Sandbox) -> int:
        own = sandbox.config.snapshot_expiration_ms
        return self._context.settings.retention.snapshots if own is None else own

    def _parent(self, snapshot: Snapshot) -> tuple[Snapshot, ...]:
        parent = self._rows.first(id=snapshot.parent_id) if snapshot.parent_id else None
        return (parent,) if parent else ()

    def _children(self, parent_id: str, limit: int) -> Page[Snapshot]:
        return self._rows.page(PageRequest(limit), parent_id=parent_id)

    def _node(self, snapshot: Snapshot) -> TreeNode:
        if snapshot.parent_id is None:
            return TreeNode(snapshot, [], False)
        others = self._rows.c.id != snapshot.id
        page = self._rows.page(PageRequest(_SIBLINGS_SHOWN), others, parent_id=snapshot.parent_id)
        return TreeNode(snapshot, page.items, page.next is not None)


def make_current(tables: Tables, sandbox: Sandbox, snapshot: Snapshot) -> None:
    """Have the sandbox's next session start from `snapshot`, on the image below that."""
    tables.sandboxes.update(
        sandbox.id,
        snapshot_id=snapshot.id,
        image_name=snapshot.image_name,
        image_digest=snapshot.image_digest,
    )
    tables.snapshots.update(snapshot.id, last_used_at=max(now_ms(), snapshot.last_used_at))


def mark_deleted(tables: Tables, news: News, snapshot: Snapshot) -> None:
    if snapshot.volume:
        tables.snapshots.update(snapshot.id, volume=None, updated_at=now_ms())
        news.append(notices.of_snapshot("snapshot.deleted", snapshot))


def _live_snapshots(tables: Tables, sandbox: Sandbox) -> list[Snapshot]:
    return tables.snapshots.all(tables.snapshots.c.volume.is_not(None), sandbox_id=sandbox.id)
