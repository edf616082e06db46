"""Starting a session. `endings` has the other end of its life."""

import contextlib
import dataclasses
import functools
import logging

from pinfold.control.capacity.queue import attended
from pinfold.control.capacity.unbound import Recipe
from pinfold.control.catalog import Tables
from pinfold.control.context import Context
from pinfold.control.monitoring import notices
from pinfold.control.network.egress import Egress
from pinfold.control.sessions import sources
from pinfold.control.sessions.engines import require_engine
from pinfold.control.sessions.registry import Sessions
from pinfold.control.storage.mounts import Mounts
from pinfold.host.engines.contract import Instance
from pinfold.model.errors import (
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.network import Source, without_secrets
from pinfold.model.records import (
    Mount,
    Sandbox,
    SandboxConfig,
    Session,
    Snapshot,
)
from pinfold.model.sequence import next_in_sequence
from pinfold.model.units import now_ms

log = logging.getLogger(__name__)

_MAX_HOSTNAME = 63


@dataclasses.dataclass(frozen=True, slots=True)
class Booting:
    _context: Context
    _sessions: Sessions
    _mounts: Mounts
    _egress: Egress

    async def boot(
        self,
        sandbox: Sandbox,
        snapshot: Snapshot | None,
        *,
        is_new: bool,
        source: Source | None = None,
    ) -> Sandbox:
        """Start a session, and record it with its sandbox. A failure leaves nothing of either."""
        context, config = self._context, sandbox.config
        self.check(sandbox.project, config)
        require_engine(context.settings, sandbox.project, config.engine, snapshot)
        recipe = Recipe(config.engine, sandbox.image_digest, config.resources)
        files = snapshot.volume if snapshot else None
        async with contextlib.AsyncExitStack() as stack:
            for key in (sandbox.image_digest, files):
                stack.enter_context(context.reclaimer.pinned(key or ""))
            await stack.enter_async_context(
                self._sessions.admission.admitted(sandbox.project, config)
            )
            blank = stack.enter_context(
                self._sessions.pool.serving(
                    recipe, has_files=bool(files), has_drives=bool(config.mounts)
                )
            )
            session = draft_session(sandbox, blank.name, blank.volume)
            try:
                mounts = await self._mounts.acquire(session, config.mounts)
                instance = await blank.boot(recipe, source=files, mounts=mounts)
                context.instances[session.id] = instance
                await self._bind(instance, session, sandbox, mounts, source)
                now = now_ms()
                session = dataclasses.replace(
                    session,
                    created_at=now,
                    updated_at=now,
                    sequence=next_in_sequence(),
                    accelerator=instance.accelerator,
                )
                sandbox = await context.catalog.write(
                    lambda tables: _record_boot(tables, sandbox, session, is_new=is_new)
                )
            except Exception as error:
                await blank.discard()
                context.instances.pop(session.id, None)
                await self._mounts.abandon(session.id)
                if isinstance(error, SandboxStoppedError):
                    # Clients take a 410 here to mean that the sandbox's files are lost.
                    raise UnavailableError("The sandbox died while it was starting.") from error
                raise
            blank.hand_over()
            self._sessions.go_live(session, sandbox, instance)
        if is_new:
            context.events.publish(notices.of_sandbox("sandbox.created", sandbox))
        context.events.publish(notices.of_session("session.started", session, "started."))
        log.info("session %s of %s/%s started", session.id, sandbox.project, sandbox.name)
        return sandbox

    def check(self, project: str, config: SandboxConfig) -> None:
        """Refuse a session that could not start just now, before any work is done for it."""
        self._context.require_room()
        self._mounts.check(project, config.mounts)

    async def _bind(
        self,
        instance: Instance,
        session: Session,
        sandbox: Sandbox,
        mounts: list[Mount],
        source: Source | None,
    ) -> None:
        """Turn a blank instance into this session."""
        host, egress = self._context.host, self._egress
        image = host.images.get(session.image_digest)
        hostname = sandbox.name.replace("_", "-")[:_MAX_HOSTNAME].strip("-") or "sandbox"
        await instance.bind(hostname, session.resources)
        await egress.apply(session.id, sandbox)
        await egress.furnish(
            instance.guest,
            hostname=hostname,
            user=image.user,
            cwd=session.cwd,
            image_name=session.image_name,
            ca_pem=sandbox.authority.certificate,
        )
        if mounts:
            await self._mounts.wait_for_readers(session)
            await host.attach(instance, mounts, user=image.user)
        if source:
            await egress.apply(session.id, sandbox, also=sources.access_for(source))
            env = {**egress.variables, **image.env, **session.env}
            last_refusal = functools.partial(egress.last_refusal, session.id)
            await attended(sources.fetch(instance.guest, source, image, env, last_refusal))
            await egress.apply(session.id, sandbox)


def draft_session(sandbox: Sandbox, session_id: str, volume: str | None) -> Session:
    """Describe a sandbox's next session, which is pending if it has no volume yet."""
    now = now_ms()
    return Session(
        id=session_id,
        project=sandbox.project,
        sandbox_id=sandbox.id,
        sandbox_name=sandbox.name,
        status="running" if volume else "pending",
        resources=sandbox.config.resources,
        timeout_ms=sandbox.config.timeout_ms,
        timeout_is_default=sandbox.config.timeout_is_default,
        region=sandbox.config.region,
        image_name=sandbox.image_name,
        image_digest=sandbox.image_digest,
        cwd=sandbox.cwd,
        env=sandbox.config.env,
        network=without_secrets(sandbox.config.network),
        volume=volume,
        requested_at=now,
        created_at=now,
        updated_at=now,
        engine=sandbox.config.engine,
        source_snapshot_id=sandbox.snapshot_id,
    )


def _record_boot(tables: Tables, sandbox: Sandbox, session: Session, *, is_new: bool) -> Sandbox:
    now = session.created_at
    # A writer's version says where to begin. Its later sessions go on from what it committed.
    mounts = {
        path: dataclasses.replace(each, version=None) if each.commits else each
        for path, each in sandbox.config.mounts.items()
    }
    config = dataclasses.replace(sandbox.config, mounts=mounts)
    sandbox = dataclasses.replace(
        sandbox,
        config=config,
        session_id=session.id,
        status="running",
        updated_at=now,
        status_updated_at=now,
    )
    if not is_new:
        tables.sandboxes.delete(id=sandbox.id)
    tables.sandboxes.insert(sandbox)
    tables.sessions.insert(session)
    if session.source_snapshot_id:
        tables.snapshots.update(session.source_snapshot_id, last_used_at=now)
    return sandbox
