"""A snapshot is a sandbox's saved files, which it or another sandbox can start from."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

import sqlalchemy as sa

from pinfold.control.capacity.quotas import Quotas, require_disk_space
from pinfold.control.catalog import Catalog, Tables, Transaction, schema
from pinfold.control.catalog.search import SnapshotFilter, search_snapshots
from pinfold.control.events import notices
from pinfold.control.settings import Settings
from pinfold.control.storage.memories import add_memory, drop_memory
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.engines.contract import Instance
from pinfold.host.storage import Storage
from pinfold.host.storage.contract import HoldStill
from pinfold.model.errors import NotFoundError, SandboxStoppedError
from pinfold.model.protocol.choices import SnapshotDisposal
from pinfold.model.protocol.work_marks import may_hold_work
from pinfold.model.records import (
    NEVER,
    Memory,
    Page,
    PageRequest,
    Sandbox,
    SandboxConfig,
    Session,
    Snapshot,
    SnapshotMethod,
    new_id,
)
from pinfold.model.units import now_ms

_SIBLINGS_SHOWN = 10

_columns = schema.snapshots.c
IS_DISPOSABLE = _columns.disposable == sa.literal(True, _columns.disposable.type)
"""The condition that selects the snapshots to which the server's own limits apply."""
_HISTORY = (
    schema.snapshots.select()
    .where(_columns.sandbox_id == sa.bindparam("sandbox_id"))
    .where(_columns.volume > "", _columns.method != "fork")
    .order_by(_columns.id)
)
_DISPOSABLE_HISTORY = _HISTORY.where(IS_DISPOSABLE)


@dataclass(frozen=True, slots=True)
class SavedFiles:
    """Saved files are a sealed volume that is about to become a snapshot."""

    volume: str
    size_bytes: int
    method: SnapshotMethod
    expiration_ms: int | None
    id: str = field(default_factory=lambda: new_id("snap"))
    label: str | None = None
    memory: Memory | None = None
    """The stored memory that goes with the files. It has the same id."""
    drive_bytes: int = 0
    """The size of what the memory keeps of drives, apart from their versions."""


@dataclass(frozen=True, slots=True)
class TreeNode:
    """A node is a snapshot in the tree of its history, with the others that share its parent."""

    snapshot: Snapshot
    siblings: list[Snapshot]
    has_more_siblings: bool


@dataclass(frozen=True, slots=True)
class Snapshots:
    """Finds, records and deletes snapshots, and applies the rules for how many are kept."""

    _settings: Settings
    _catalog: Catalog
    _volumes: Storage
    _reclaimer: Reclaimer
    _quotas: Quotas
    _instances: Mapping[str, Instance]

    def find(self, project: str, snapshot_id: str) -> Snapshot | None:
        return self._catalog.read.snapshots.first(id=snapshot_id, project=project)

    def get(self, project: str, snapshot_id: str) -> Snapshot:
        if found := self.find(project, snapshot_id):
            return self.with_expiry(found)
        raise NotFoundError(f"There is no snapshot {snapshot_id!r}. See `pinfold snapshot ls`.")

    def pinned(
        self, project: str, snapshot_id: str
    ) -> contextlib.AbstractAsyncContextManager[Snapshot]:
        """Find a snapshot that still has its files, and pin them and its image during a block."""
        return self._reclaimer.find_and_pin(lambda: self._usable(project, snapshot_id))

    def _usable(self, project: str, snapshot_id: str) -> Snapshot:
        found = self.find(project, snapshot_id)
        if found is None or found.volume is None:
            what = "has expired or been deleted" if found else "does not exist"
            raise SandboxStoppedError(
                f"The snapshot {snapshot_id!r} {what}. `pinfold snapshot ls` shows the others.",
                code="snapshot_not_found",
            )
        return found

    async def page(self, project: str, page: PageRequest, wanted: SnapshotFilter) -> Page[Snapshot]:
        found = await self._catalog.scan(lambda t: search_snapshots(t, project, page, wanted))
        return Page([self.with_expiry(each) for each in found.items], found.next)

    def tree(
        self, project: str, snapshot_id: str, *, limit: int, ancestors: bool
    ) -> tuple[TreeNode, Page[TreeNode]]:
        """Return a snapshot's node, and a page of its ancestors or its newest line of children."""
        rows, line = self._catalog.read.snapshots, [self.get(project, snapshot_id)]
        while len(line) <= limit + 1:
            if ancestors:
                step = rows.all(id=line[-1].parent_id)
            else:
                step = rows.page(PageRequest(1), parent_id=line[-1].id).items
            if not step:
                break
            line += step
        anchor, *nodes = map(self._node, line[: limit + 1])
        return anchor, Page(nodes, line[limit].id if len(line) > limit + 1 else None)

    async def delete(self, project: str, snapshot_id: str) -> Snapshot:
        self.get(project, snapshot_id)
        await self._reclaimer.commit(lambda t: mark_deleted(t, t.snapshots.one(id=snapshot_id)))
        return self.get(project, snapshot_id)

    async def delete_when_unused(self, project: str, snapshot_id: str) -> Snapshot:
        """Delete a snapshot as soon as no sandbox needs it, by marking it as made for a fork."""
        self.get(project, snapshot_id)

        def give_up(tables: Transaction) -> None:
            if tables.snapshots.one(id=snapshot_id).volume:
                tables.snapshots.update(snapshot_id, method="fork", disposable=True)
            self._let_go(tables, snapshot_id)

        await self._reclaimer.commit(give_up)
        return self.get(project, snapshot_id)

    @contextlib.asynccontextmanager
    async def for_fork(self) -> AsyncIterator[str]:
        """Yield a pinned id for a fork's snapshot. If the block fails, the snapshot is deleted."""
        snapshot_id = new_id("snap")
        try:
            with self._reclaimer.pinned(snapshot_id):
                yield snapshot_id
        except Exception:
            await self._reclaimer.commit(lambda tables: self._let_go(tables, snapshot_id))
            raise

    @contextlib.asynccontextmanager
    async def copy_running(
        self, session: Session, hold_still: HoldStill | None = None
    ) -> AsyncIterator[tuple[str, int]]:
        """Copy a running session's files, and yield the volume and its size for `record`.

        The session is frozen for the copy, unless `hold_still` holds it in another way.
        """
        self.require_room(session.project)
        assert session.volume
        held = hold_still or functools.partial(self._instances[session.id].frozen, flushed=True)
        async with self._reclaimer.new_volume() as volume:
            await self._volumes.clone(session.volume, volume, limit_bytes=None, hold_still=held)
            yield volume, await self._volumes.size(volume)

    def require_room(self, project: str) -> None:
        require_disk_space(self._volumes)
        self._quotas.require_storage(project)

    def record(self, tables: Transaction, session: Session, saved: SavedFiles) -> None:
        """Add a session's snapshot, and evict the earlier ones that are then too many."""
        sandbox, now = tables.sandboxes.one(id=session.sandbox_id), now_ms()
        config, for_fork = sandbox.config, saved.method == "fork"
        keep = config.keep_last
        choices = saved.expiration_ms, keep and keep.expiration_ms, self._expiration(sandbox)
        # Only a snapshot that was asked for overrules a rollback.
        left_behind = session.rolled_back and saved.method != "manual"
        unasked = saved.method == "automatic" and not left_behind and not _sets_retention(config)
        memory_bytes = saved.memory.size_bytes + saved.drive_bytes if saved.memory else None
        snapshot = Snapshot(
            id=saved.id,
            project=session.project,
            sandbox_id=sandbox.id,
            sandbox_name=sandbox.name,
            session_id=session.id,
            parent_id=session.parent_snapshot_id,
            root_id=root_of(tables, session.parent_snapshot_id) or saved.id,
            method=saved.method,
            region=session.region,
            image_name=session.image_name,
            image_digest=session.image_digest,
            volume=saved.volume,
            size_bytes=saved.size_bytes + (memory_bytes or 0),
            expiration_ms=next(each for each in choices if isinstance(each, int)),
            created_at=now,
            updated_at=now,
            last_used_at=now,
            engine=session.engine,
            disposable=unasked or for_fork,
            network=session.network,
            label=saved.label,
            memory_bytes=memory_bytes,
        )
        tables.snapshots.insert(snapshot)
        if saved.memory:
            add_memory(tables, saved.memory)
        tables.notices.append(notices.of_snapshot("snapshot.created", snapshot))
        if for_fork:
            return
        tables.sessions.update(
            session.id, latest_snapshot_id=snapshot.id, rolled_back=left_behind, updated_at=now
        )
        if not left_behind:
            self.make_current(tables, sandbox, snapshot)
            self._evict(tables, sandbox)

    def make_current(self, tables: Transaction, sandbox: Sandbox, snapshot: Snapshot) -> None:
        """Have the sandbox's next session start from `snapshot`, and on the snapshot's image."""
        tables.sandboxes.update(
            sandbox.id,
            snapshot_id=snapshot.id,
            image_name=snapshot.image_name,
            image_digest=snapshot.image_digest,
        )
        _note_use(tables, snapshot)
        self._let_go(tables, sandbox.snapshot_id)

    def _let_go(self, tables: Transaction, snapshot_id: str | None) -> None:
        """Release a sandbox's former snapshot. One made for a fork is deleted if now unused."""
        snapshot = tables.snapshots.first(id=snapshot_id) if snapshot_id else None
        if snapshot and snapshot.volume and snapshot.disposable:
            if snapshot.method == "fork":
                self._delete_unused(tables, [snapshot])
            else:
                _note_use(tables, snapshot)

    def delete_own(self, tables: Transaction, sandbox: Sandbox, which: SnapshotDisposal) -> None:
        """Delete a removed sandbox's snapshots, except those that other sandboxes need.

        An automatic snapshot that another sandbox resumes from is deleted once none needs it.
        """
        for each in _live_snapshots(tables, sandbox) if which in ("all", "automatic") else ():
            if which == "all" or each.method == "automatic":
                if not self.is_needed(tables, each):
                    mark_deleted(tables, each)
                elif each.method == "automatic":
                    tables.snapshots.update(each.id, method="fork", disposable=True)
        self._let_go(tables, sandbox.snapshot_id)

    def is_needed(self, tables: Tables, snapshot: Snapshot) -> bool:
        """Say whether some sandbox would resume from a snapshot, or is starting from it."""
        # The pin is checked first, since a starting sandbox has its row before it unpins.
        is_pinned = self._reclaimer.is_pinned(snapshot.id)
        return is_pinned or tables.sandboxes.exists(snapshot_id=snapshot.id)

    def with_expiry(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot for display: if superseded, with the server's age limit as expiry."""
        age_ms = self._settings.retention.superseded_snapshot_age
        is_later = age_ms == NEVER or snapshot.expires_before(age_ms)
        if not snapshot.disposable or not snapshot.volume or is_later:
            return snapshot
        if self.is_needed(self._catalog.read, snapshot):
            return snapshot
        return dataclasses.replace(snapshot, expiration_ms=age_ms)

    def _delete_unused(self, tables: Transaction, snapshots: list[Snapshot]) -> None:
        for snapshot in snapshots:
            if not self.is_needed(tables, snapshot):
                mark_deleted(tables, snapshot)

    def _evict(self, tables: Transaction, sandbox: Sandbox) -> None:
        if (keep := sandbox.config.keep_last) is None:
            self._evict_superseded(tables, sandbox)
        elif keep.delete_evicted:
            self._delete_unused(tables, _live_snapshots(tables, sandbox)[: -keep.count])
        else:
            for snapshot in _live_snapshots(tables, sandbox)[: -keep.count]:
                if snapshot.expiration_ms == keep.expiration_ms:
                    tables.snapshots.update(snapshot.id, expiration_ms=self._expiration(sandbox))

    def _evict_superseded(self, tables: Transaction, sandbox: Sandbox) -> None:
        kept = self._settings.retention.superseded_snapshots
        # Without an earlier snapshot, none has just been superseded.
        if kept is None or sandbox.snapshot_id is None:
            return
        if len(disposable := _live_snapshots(tables, sandbox, disposable=True)) > kept:
            superseded = [each for each in disposable if not self.is_needed(tables, each)]
            self._delete_unused(tables, superseded[::-1][kept:])

    def _expiration(self, sandbox: Sandbox) -> int:
        if (own := sandbox.config.snapshot_expiration_ms) is not None:
            return own
        # The server's expiry would delete the only copy of an agent's unapplied work.
        is_spared = may_hold_work(sandbox.name, sandbox.config.tags)
        return NEVER if is_spared else self._settings.retention.snapshots

    def _node(self, snapshot: Snapshot) -> TreeNode:
        if snapshot.parent_id is None:
            return TreeNode(snapshot, [], False)
        rows, others = self._catalog.read.snapshots, _columns.id != snapshot.id
        page = rows.page(PageRequest(_SIBLINGS_SHOWN), others, parent_id=snapshot.parent_id)
        return TreeNode(snapshot, page.items, page.next is not None)


def _sets_retention(config: SandboxConfig) -> bool:
    """Say whether a sandbox's owner has chosen how long, or how many, snapshots are kept."""
    return config.keep_all or (config.keep_last, config.snapshot_expiration_ms) != (None, None)


def root_of(tables: Tables, parent_id: str | None) -> str | None:
    """Return the root id for a child of this parent, whose record may have been forgotten."""
    if parent_id is None:
        return None
    kin = tables.snapshots.first(id=parent_id) or tables.snapshots.first(parent_id=parent_id)
    return kin.root_id if kin else parent_id


def keep_for_good(tables: Tables, snapshot_id: str) -> None:
    """Exempt a snapshot from the server's limits on age and count, since someone wants it."""
    tables.snapshots.update(snapshot_id, disposable=False)


def keep_history(tables: Tables, sandbox: Sandbox) -> None:
    """Exempt the snapshots that a sandbox's stops saved from the limits on age and count."""
    for snapshot in _live_snapshots(tables, sandbox, disposable=True):
        keep_for_good(tables, snapshot.id)


def mark_deleted(tables: Transaction, snapshot: Snapshot) -> None:
    if snapshot.volume:
        if snapshot.memory_bytes is not None:
            drop_memory(tables, snapshot.id)
        tables.snapshots.update(snapshot.id, volume=None, updated_at=now_ms())
        tables.released.append(snapshot.volume)
        tables.notices.append(notices.of_snapshot("snapshot.deleted", snapshot))


def _note_use(tables: Tables, snapshot: Snapshot) -> None:
    tables.snapshots.update(snapshot.id, last_used_at=max(now_ms(), snapshot.last_used_at))


def _live_snapshots(
    tables: Tables, sandbox: Sandbox, *, disposable: bool = False
) -> list[Snapshot]:
    """Return a sandbox's undeleted snapshots, oldest first, except those made for its forks."""
    statement = _DISPOSABLE_HISTORY if disposable else _HISTORY
    return tables.snapshots.selected(statement, sandbox_id=sandbox.id)
