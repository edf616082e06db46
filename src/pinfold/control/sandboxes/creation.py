"""New sandboxes: from an image, from a snapshot, or as forks."""

import contextlib
import dataclasses
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass

from pinfold.control.context import Context
from pinfold.control.network.egress import Egress
from pinfold.control.network.policies import Policies
from pinfold.control.sandboxes.configuration import ConfigChanges, apply_changes, default_config
from pinfold.control.sandboxes.pending import PENDING_SESSION
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sessions.boot import Booting
from pinfold.control.sessions.engines import require_engine
from pinfold.control.sessions.registry import Sessions
from pinfold.control.storage.images import Images
from pinfold.control.storage.snapshots import Snapshots, keep_for_good
from pinfold.model.errors import InvalidRequestError
from pinfold.model.network import Source, without_secret_rules
from pinfold.model.records import NEVER, Authority, Base, Sandbox, SandboxConfig, Snapshot, new_id
from pinfold.model.units import now_ms


@dataclass(frozen=True, slots=True)
class StartingPoint:
    """Where a new sandbox's files come from."""

    image: str | Base | None = None
    snapshot_id: str | None = None
    source: Source | None = None
    inherits_policy: bool = False
    """Whether the snapshot's network policy takes the place of the server's default."""


@dataclass(frozen=True, slots=True)
class Creation:
    _context: Context
    _sandboxes: Sandboxes
    _sessions: Sessions
    _booting: Booting
    _snapshots: Snapshots
    _images: Images
    _egress: Egress
    _policies: Policies

    async def create(
        self, project: str, name: str | None, changes: ConfigChanges, start: StartingPoint
    ) -> Sandbox:
        settings = self._context.settings
        async with self._new_name(project, name) as name:
            config = default_config(settings)
            engine, network = settings.engine.of(project).default, config.network
            snapshot_id = start.snapshot_id
            if snapshot := self._snapshots.find(project, snapshot_id) if snapshot_id else None:
                engine = snapshot.engine
                if start.inherits_policy and snapshot.network:
                    network = without_secret_rules(snapshot.network)
            config = dataclasses.replace(config, engine=engine, network=network)
            config = apply_changes(config, changes, settings)
            base, snapshot = self._find(project, start)
            draft = self._draft(project, name, config, base)
            with self._context.arrivals.expecting(draft):
                sandbox = await self._boot(draft, changes, snapshot, start.source)
        if snapshot and snapshot.disposable:
            await self._context.catalog.write(lambda tables: keep_for_good(tables, snapshot.id))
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
    ) -> Sandbox:
        """From the parent's current snapshot or, with `live`, from its files as they are now."""
        context = self._context
        async with self._new_name(project, name) as name, contextlib.AsyncExitStack() as stack:
            parent = self._sandboxes.get(project, parent_name)
            base = Base(parent.image_name, parent.image_digest)
            draft = self._draft(project, name, self._inherited(parent, changes), base)
            stack.enter_context(context.arrivals.expecting(draft))
            self._booting.check(project, draft.config)
            if live and parent.status == "running":
                # So that no files are copied for a fork that would be refused.
                await self._sessions.admission.rehearse(project, draft.config)
            async with self._sandboxes.settled(project, parent_name) as parent:
                config, snapshot_id = self._inherited(parent, changes), parent.snapshot_id
                if live and parent.status == "running":
                    snapshot_id = await stack.enter_async_context(self._files_for_fork(parent))
            base = Base(parent.image_name, parent.image_digest)
            start = StartingPoint(image or (None if snapshot_id else base), snapshot_id)
            base, snapshot = self._find(project, start)
            draft = dataclasses.replace(self._draft(project, name, config, base), id=draft.id)
            return await self._boot(draft, changes, snapshot, None)

    @contextlib.asynccontextmanager
    async def _new_name(self, project: str, name: str | None) -> AsyncIterator[str]:
        """Hold the lock of a name that no sandbox has."""
        name = name or f"sandbox-{secrets.token_hex(5)}"
        async with self._context.sandbox_locks.hold(project, name):
            if self._context.catalog.read.sandboxes.exists(project=project, name=name):
                raise InvalidRequestError(
                    f"name: there is already a sandbox {name!r}. Use that, or pick another name.",
                    code="name_taken",
                )
            yield name

    @contextlib.asynccontextmanager
    async def _files_for_fork(self, parent: Sandbox) -> AsyncIterator[str]:
        """Snapshot a running sandbox. If the block fails, the snapshot goes again."""
        snapshot_id = new_id("snap")
        session = self._sessions.get(parent.project, parent.session_id)
        try:
            with self._context.reclaimer.pinned(snapshot_id):
                await self._sandboxes.snapshot_running(session, snapshot_id, "fork", NEVER)
                yield snapshot_id
        except Exception:
            await self._snapshots.release(snapshot_id)
            raise

    def _inherited(self, parent: Sandbox, changes: ConfigChanges) -> SandboxConfig:
        config = dataclasses.replace(parent.config, mounts={})
        return apply_changes(config, changes, self._context.settings)

    def _draft(self, project: str, name: str, config: SandboxConfig, base: Base) -> Sandbox:
        now = now_ms()
        return Sandbox(
            id=new_id("box"),
            project=project,
            name=name,
            config=config,
            authority=Authority("", ""),
            image_name=base.name,
            image_digest=base.digest,
            cwd=self._context.host.images.get(base.digest).cwd,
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
    ) -> Sandbox:
        context, project = self._context, draft.project
        context.previews.require_room(None, draft.config.ports)
        require_engine(context.settings, project, draft.config.engine, snapshot)
        base = Base(draft.image_name, draft.image_digest)
        with contextlib.ExitStack() as stack:
            for key in (base.digest, *((snapshot.id, snapshot.volume) if snapshot else ())):
                stack.enter_context(context.reclaimer.pinned(key or ""))
            stack.enter_context(self._sessions.admission.quotas.new_sandbox(project, draft.name))
            sandbox = dataclasses.replace(
                draft,
                config=await self._policies.applied(project, draft.config, changes.network, base),
                authority=self._egress.new_authority(draft.name),
                snapshot_id=snapshot.id if snapshot else None,
            )
            return await self._booting.boot(sandbox, snapshot, is_new=True, source=source)

    def _find(self, project: str, start: StartingPoint) -> tuple[Base, Snapshot | None]:
        image = start.image
        if start.snapshot_id is None:
            return image if isinstance(image, Base) else self._images.resolve(project, image), None
        snapshot = self._snapshots.usable(project, start.snapshot_id)
        if isinstance(image, str) and image != snapshot.image_name:
            raise InvalidRequestError(
                f"image: the snapshot's files lie on {snapshot.image_name!r}, and cannot move to "
                "another image. Leave it out."
            )
        return Base(snapshot.image_name, snapshot.image_digest), snapshot
