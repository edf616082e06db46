"""New sandboxes: from an image, from a snapshot, or as forks."""

import contextlib
import dataclasses
import secrets
from dataclasses import dataclass

from pinfold.control.booting import Booting
from pinfold.control.configuration import ConfigChanges, apply_changes, default_config
from pinfold.control.context import Context
from pinfold.control.egress import Egress
from pinfold.control.engines import require_engine
from pinfold.control.images import Images
from pinfold.control.policies import Policies
from pinfold.control.sandboxes import Sandboxes
from pinfold.control.sessions import Sessions
from pinfold.control.snapshots import Snapshots
from pinfold.model.errors import InvalidRequestError
from pinfold.model.network import Source
from pinfold.model.records import Base, Sandbox, SandboxConfig, Snapshot, new_id
from pinfold.model.units import now_ms


@dataclass(frozen=True, slots=True)
class StartingPoint:
    """Where a new sandbox's files come from."""

    image: str | Base | None = None
    snapshot_id: str | None = None
    source: Source | None = None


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
        snapshot = self._snapshots.find(project, start.snapshot_id or "")
        engine = snapshot.engine if snapshot else settings.engine.of(project).default
        config = dataclasses.replace(default_config(settings), engine=engine)
        config = apply_changes(config, changes, settings)
        return await self._create(project, name, config, changes, start)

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
        async with self._sandboxes.settled(project, parent_name) as parent:
            inherited = dataclasses.replace(parent.config, mounts={})
            config = apply_changes(inherited, changes, self._context.settings)
            self._require_unused(project, name)
            self._booting.check(project, config)
            snapshot_id = parent.snapshot_id
            if live and parent.status == "running":
                # Or each refusal would leave a snapshot behind.
                await self._sessions.admission.rehearse(project, config)
                session = self._sessions.get(project, parent.session_id)
                snapshot_id = (
                    await self._sandboxes.snapshot_running(session, "automatic", None)
                ).id
        base = image or (None if snapshot_id else Base(parent.image_name, parent.image_digest))
        return await self._create(project, name, config, changes, StartingPoint(base, snapshot_id))

    async def _create(
        self,
        project: str,
        name: str | None,
        config: SandboxConfig,
        changes: ConfigChanges,
        start: StartingPoint,
    ) -> Sandbox:
        context, name = self._context, name or f"sandbox-{secrets.token_hex(5)}"
        context.previews.require_room(None, config.ports)
        base, snapshot = self._find(project, start)
        require_engine(context.settings, project, config.engine, snapshot)
        async with contextlib.AsyncExitStack() as stack:
            for key in (base.digest, *((snapshot.id, snapshot.volume) if snapshot else ())):
                stack.enter_context(context.reclaimer.pinned(key or ""))
            await stack.enter_async_context(context.sandbox_locks.hold(project, name))
            self._require_unused(project, name)
            stack.enter_context(self._sessions.admission.quotas.new_sandbox(project, name))
            config = await self._policies.applied(project, config, changes.network, base)
            now = now_ms()
            sandbox = Sandbox(
                id=new_id("box"),
                project=project,
                name=name,
                config=config,
                authority=self._egress.new_authority(name),
                image_name=base.name,
                image_digest=base.digest,
                cwd=context.host.images.get(base.digest).cwd,
                status="running",
                session_id="",
                snapshot_id=start.snapshot_id,
                created_at=now,
                updated_at=now,
                status_updated_at=now,
            )
            return await self._booting.boot(sandbox, snapshot, is_new=True, source=start.source)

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

    def _require_unused(self, project: str, name: str | None) -> None:
        if name and self._context.catalog.read.sandboxes.first(project=project, name=name):
            raise InvalidRequestError(
                f"name: there is already a sandbox {name!r}. Use that, or pick another name.",
                code="name_taken",
            )
