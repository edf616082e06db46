"""Creates sandboxes from an image, from a snapshot, or as forks."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import Quotas
from pinfold.control.catalog import Catalog, Tables
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.network.previews import Previews
from pinfold.control.sandboxes.configuration import ConfigChanges, apply_changes, default_config
from pinfold.control.sandboxes.pending import PendingBoots
from pinfold.control.sandboxes.policies import Policies
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sessions.boot import Booter
from pinfold.control.sessions.engines import require_engine
from pinfold.control.sessions.registry import PENDING_SESSION
from pinfold.control.sessions.saving import require_copyable
from pinfold.control.settings import Settings
from pinfold.control.storage.images import Images
from pinfold.control.storage.memories import Memories
from pinfold.control.storage.snapshots import Snapshots, keep_for_good
from pinfold.model.egress.policy import Source, without_secret_rules
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.images import Image
from pinfold.model.records import (
    NEVER,
    Authority,
    BaseImage,
    Memory,
    Sandbox,
    SandboxConfig,
    Snapshot,
    new_id,
)
from pinfold.model.services import Service
from pinfold.model.units import now_ms


@dataclass(frozen=True, slots=True)
class StartingPoint:
    """A starting point says where a new sandbox's files come from."""

    image: str | BaseImage | None = None
    snapshot_id: str | None = None
    source: Source | None = None
    inherits_policy: bool = False
    """If set, the snapshot's network policy takes the place of the server's default."""
    services: Callable[[Image, Sequence[int]], tuple[Service, ...]] | None = None
    """Defines the sandbox's services, given its image and its ports."""


@dataclass(frozen=True, slots=True)
class SandboxCreator:
    """Settles a new sandbox's name, files and configuration, and has its first session booted."""

    _settings: Settings
    _catalog: Catalog
    _locks: KeyedLocks
    _pending: PendingBoots
    _quotas: Quotas
    _admission: Admission
    _images: Images
    _snapshots: Snapshots
    _memories: Memories
    _policies: Policies
    _previews: Previews
    _booter: Booter
    _sandboxes: Sandboxes

    async def create(
        self, project: str, name: str | None, changes: ConfigChanges, start: StartingPoint
    ) -> Sandbox:
        restores = changes.fields.get("pausable") is not False
        async with (
            self._new_name(project, name) as name,
            self._memories.pinned(start.snapshot_id if restores else None) as memory,
        ):
            config = default_config(self._settings)
            engine, network = self._settings.engine.of(project).default, config.network
            snapshot_id = start.snapshot_id
            if snapshot := self._snapshots.find(project, snapshot_id) if snapshot_id else None:
                engine = snapshot.engine
                if start.inherits_policy and snapshot.network:
                    network = without_secret_rules(snapshot.network)
                if memory:
                    config = _as_saved(self._catalog.read, config, memory)
            config = dataclasses.replace(config, engine=engine, network=network)
            config = apply_changes(config, changes, self._settings)
            async with self._pinned(project, start) as (base, snapshot):
                if start.services:
                    services = start.services(self._images.get(base.digest), config.ports)
                    by_name = {each.name: each for each in (*config.services, *services)}
                    config = dataclasses.replace(config, services=tuple(by_name.values()))
                with self._pending.booting(draft := self._draft(project, name, config, base)):
                    sandbox = await self._boot(draft, changes, snapshot, start.source, memory)
        if snapshot and snapshot.disposable:
            await self._catalog.write(lambda tables: keep_for_good(tables, snapshot.id))
        return sandbox

    async def fork(
        self,
        project: str,
        parent_name: str,
        name: str | None,
        changes: ConfigChanges,
        *,
        image: str | None,
        live: bool,
        with_memory: bool = False,
    ) -> Sandbox:
        """Fork from the parent's current snapshot or, with `live`, from its files as they are.

        `with_memory` takes the processes too, of a parent that runs or is paused.
        """
        live, memory = live or with_memory, None
        async with self._new_name(project, name) as name, contextlib.AsyncExitStack() as stack:
            parent = self._sandboxes.get(project, parent_name)
            draft = self._draft(project, name, self._inherited(parent, changes), _base_of(parent))
            stack.enter_context(self._pending.booting(draft))
            self._booter.check(project, draft.config)
            if live and parent.status == "running":
                # This is a trial, so that no files are copied for a fork that would be refused.
                async with self._quotas.new_sandbox(project, name):
                    pass
                await self._admission.rehearse(project, draft.config)
            async with self._sandboxes.settled(project, parent_name) as parent:
                snapshot_id = parent.snapshot_id
                if live and parent.status == "running":
                    snapshot_id = await stack.enter_async_context(self._snapshots.for_fork())
                    if with_memory:
                        lent = self._sandboxes.lend_memory(parent, snapshot_id)
                        memory = await stack.enter_async_context(lent)
                    else:
                        session = self._sandboxes.session_of(parent)
                        await self._sandboxes.snapshot_running(session, snapshot_id, "fork", NEVER)
                elif with_memory:
                    memory = await stack.enter_async_context(self._memory_of_paused(parent))
                config = self._inherited(parent, changes, memory)
                start = StartingPoint(
                    image or (None if snapshot_id else _base_of(parent)), snapshot_id
                )
                base, snapshot = await stack.enter_async_context(self._pinned(project, start))
            draft = dataclasses.replace(self._draft(project, name, config, base), id=draft.id)
            return await self._boot(draft, changes, snapshot, None, memory)

    @contextlib.asynccontextmanager
    async def _memory_of_paused(self, parent: Sandbox) -> AsyncIterator[Memory]:
        async with self._memories.pinned(parent.snapshot_id) as memory:
            if not (memory and self._sandboxes.is_paused(parent)):
                raise InvalidRequestError(
                    f"withMemory: the sandbox {parent.name!r} has stopped, so it has no processes. "
                    "Fork it without memory."
                )
            require_copyable(memory.mounts)
            yield memory

    @contextlib.asynccontextmanager
    async def _new_name(self, project: str, name: str | None) -> AsyncIterator[str]:
        """Lock and yield a new sandbox's name, generating one if needed. Raise if it is taken."""
        name = name or f"sandbox-{secrets.token_hex(5)}"
        async with self._locks.hold(project, name):
            if self._catalog.read.sandboxes.exists(project=project, name=name):
                raise InvalidRequestError(
                    f"name: there is already a sandbox {name!r}. Use that, or pick another name.",
                    code="name_taken",
                )
            yield name

    @contextlib.asynccontextmanager
    async def _pinned(
        self, project: str, start: StartingPoint
    ) -> AsyncIterator[tuple[BaseImage, Snapshot | None]]:
        """Find the image and the snapshot to start from, and pin them during the block."""
        if start.snapshot_id is None:
            async with self._images.pinned(project, start.image) as base:
                yield base, None
            return
        async with self._snapshots.pinned(project, start.snapshot_id) as snapshot:
            if isinstance(start.image, str) and start.image != snapshot.image_name:
                raise InvalidRequestError(
                    f"image: the snapshot's files lie on {snapshot.image_name!r}, and cannot move "
                    "to another image. Leave it out."
                )
            yield _base_of(snapshot), snapshot

    def _inherited(
        self, parent: Sandbox, changes: ConfigChanges, memory: Memory | None = None
    ) -> SandboxConfig:
        config = dataclasses.replace(parent.config, mounts={})
        if memory:
            saved = _as_saved(self._catalog.read, config, memory)
            config = dataclasses.replace(saved, services=config.services)
        return apply_changes(config, changes, self._settings)

    def _draft(self, project: str, name: str, config: SandboxConfig, base: BaseImage) -> Sandbox:
        now = now_ms()
        return Sandbox(
            id=new_id("box"),
            project=project,
            name=name,
            config=config,
            authority=Authority("", ""),
            image_name=base.name,
            image_digest=base.digest,
            cwd=self._images.get(base.digest).cwd,
            status="pending",
            session_id=PENDING_SESSION,
            created_at=now,
            updated_at=now,
            status_updated_at=now,
        )

    async def _boot(
        self,
        draft: Sandbox,
        changes: ConfigChanges,
        snapshot: Snapshot | None,
        source: Source | None,
        memory: Memory | None,
    ) -> Sandbox:
        project, config = draft.project, draft.config
        with self._previews.exposing(draft.id, config.ports):
            require_engine(self._settings, project, config.engine, snapshot)
            # What was only inherited must not keep anyone from the files where pausing is off.
            if changes.fields.get("pausable"):
                await self._booter.prepare_pausing(project, config.engine)
            async with self._quotas.new_sandbox(project, draft.name):
                sandbox = dataclasses.replace(
                    draft,
                    config=await self._policies.applied(
                        project, config, changes.network, _base_of(draft)
                    ),
                    snapshot_id=snapshot.id if snapshot else None,
                )
                return await self._booter.boot(sandbox, snapshot, source, memory)


def _as_saved(tables: Tables, config: SandboxConfig, memory: Memory) -> SandboxConfig:
    """Give a new sandbox the settings that saved processes depend on, but never a drive's lease.

    A drive or a version that is gone is left out, so that it costs only the processes.
    """
    saved, mounts = memory.config, {}
    for mount in memory.mounts:
        if (request := saved.mounts.get(mount.path)) and not request.writable:
            number = {"number": request.version} if request.version else {}
            if tables.versions.exists(drive_id=mount.drive_id, **number):
                mounts[mount.path] = request
    return dataclasses.replace(
        config, pausable=True, resources=saved.resources, mounts=mounts, services=saved.services
    )


def _base_of(record: Sandbox | Snapshot) -> BaseImage:
    return BaseImage(record.image_name, record.image_digest)
