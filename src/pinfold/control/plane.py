"""Control as a whole: put together, recovered from whatever the last server left, and shut down."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

import sqlalchemy as sa

from pinfold.control.auth.tokens import Tokens
from pinfold.control.catalog import Catalog
from pinfold.control.clock import Clock
from pinfold.control.commands.followers import Followers
from pinfold.control.commands.history import CommandHistory
from pinfold.control.commands.terminals import Terminals
from pinfold.control.concurrency import Background
from pinfold.control.context import Context
from pinfold.control.monitoring.activity import Activity
from pinfold.control.monitoring.audit import AuditLog
from pinfold.control.monitoring.health import Health
from pinfold.control.monitoring.limits import Limits
from pinfold.control.monitoring.stray_output import keep_short
from pinfold.control.network.egress import Egress
from pinfold.control.network.host_network import load_host_network
from pinfold.control.network.policies import Policies
from pinfold.control.network.previews import Previews
from pinfold.control.sandboxes.creation import Creation
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sessions.boot import Booting
from pinfold.control.sessions.engines import Engines
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.stop import Endings
from pinfold.control.sessions.supervisor import Supervisor, timed_out
from pinfold.control.sessions.teardown import Teardown
from pinfold.control.settings import Settings
from pinfold.control.storage.backup_source import ServedSource
from pinfold.control.storage.drives import Drives
from pinfold.control.storage.export import Transfers
from pinfold.control.storage.images import Images
from pinfold.control.storage.mounts import Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.retention import Retention
from pinfold.control.storage.snapshots import Snapshots
from pinfold.control.storage.usage import Census, Usage, measure_usage, take_census
from pinfold.control.vault import Vault
from pinfold.host.cgroups.envelope import CapacityOptions
from pinfold.host.engines.microvm.engine import MicrovmOptions
from pinfold.host.machine import Host, HostOptions
from pinfold.host.network import NetworkOptions
from pinfold.model.errors import PinfoldError
from pinfold.model.network import HostNetwork
from pinfold.model.records import Reason, Session
from pinfold.model.storage import Room

log = logging.getLogger(__name__)

_LOST = Reason(
    "host_crashed", "Its processes were gone when the server started, as after a reboot or a crash."
)


class ControlPlane:
    def __init__(self, home: Path, context: Context, audit: AuditLog) -> None:
        self.settings = context.settings
        self.events = context.events
        self.audit = audit
        self.health = Health(context, home)
        self.tokens = Tokens(context)
        self.images = Images(context)
        self.engines = Engines(context, self.images)
        self.snapshots = Snapshots(context)
        self.drives = Drives(context)
        self.previews = context.previews
        self.fairness = context.fairness
        self.followers = Followers()
        self.egress = Egress(context, home)
        self.policies = Policies(context, self.egress, self.images)
        self.backup_source = ServedSource(home, context)
        self._context = context
        self._history = CommandHistory(context.catalog, home / "output")
        self._mounts = Mounts(context, self.drives)
        self.sessions = Sessions(context, self._history, self._mounts)
        booting = Booting(context, self.sessions, self._mounts, self.egress)
        self.admission = self.sessions.admission
        self.activity = Activity(context, self.sessions.live)
        self.limits = Limits(context, self.sessions.live, self.admission.quotas, home)
        self._endings = Endings(context, self.sessions, self._history, self._mounts, self.snapshots)
        self.sandboxes = Sandboxes(
            context,
            self.sessions,
            booting,
            self._endings,
            self.snapshots,
            self.egress,
            self.policies,
        )
        self.terminals = Terminals(context, self.sessions, home)
        self.creation = Creation(
            context,
            self.sandboxes,
            self.sessions,
            booting,
            self.snapshots,
            self.images,
            self.egress,
            self.policies,
        )
        self.transfers = Transfers(context, self.drives, self.snapshots, self.images)
        latest_session = context.catalog.read.sessions.highest("sequence")
        clock = Clock(home / "clock.json", last_active_at=latest_session and latest_session // 1000)
        self._supervisor = Supervisor(context, self.sessions, self.sandboxes, clock)
        self.retention = Retention(
            context, self.sandboxes, self.snapshots, self.drives, self._supervisor, clock
        )

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, home: Path, settings: Settings) -> AsyncIterator["ControlPlane"]:
        """The caller holds the home's lock. Sandboxes keep running after the block."""
        async with contextlib.AsyncExitStack() as stack:
            found, vault = load_host_network(home), Vault(home)
            catalog = Catalog(home / "catalog", vault, settings)
            stack.callback(catalog.close)
            audit = await stack.enter_async_context(AuditLog.open(home / "logs" / "audit.db"))
            host = await Host.open(home, _host_options(settings, found))
            stack.push_async_callback(host.close)
            background = Background()
            stack.push_async_callback(background.close)
            reclaimer, teardown = Reclaimer(catalog, host, background), Teardown(background)
            stack.push_async_callback(teardown.drain)
            parts = reclaimer, background, teardown, vault, found, Previews(vault)
            plane = cls(home, Context(settings, catalog, host, *parts), audit)
            await plane._recover()
            plane.admission.count_adopted()
            stack.push_async_callback(plane.sessions.pool.close)
            plane.sessions.pool.start()
            background.start(plane._supervisor.patrol())
            background.start(plane.admission.patrol(plane._supervisor.end))
            background.start(plane.activity.patrol())
            background.start(plane.tokens.patrol())
            background.start(plane.retention.collect_regularly())
            background.start(plane._history.sweep())
            background.start(plane._history.patrol(plane.limits.growth))
            background.start(plane.limits.patrol())
            background.start(plane.limits.growth.patrol())
            background.start(audit.patrol())
            background.start(keep_short(home / "logs" / "stderr.log"))
            yield plane

    async def usage(self, project: str | None) -> Usage:
        return await measure_usage(self._context, self._history, project)

    async def census(self) -> Census:
        return await self._context.catalog.scan(take_census)

    def room(self) -> Room:
        return self._context.host.volumes.room()

    async def stop_sessions(self) -> None:
        reason = Reason("server_stopped", "The server was stopped, with its sandboxes.")
        records = [live.record for live in self.sessions.live.values()]
        stops = (self.sandboxes.stop(each.project, each.id, reason) for each in records)
        await asyncio.gather(*stops, return_exceptions=True)

    async def _recover(self) -> None:
        context, read = self._context, self._context.catalog.read
        await self._supervisor.follow_clock()
        active = read.sessions.all(read.sessions.c.volume.is_not(None))
        # Also those that were being stopped, whose processes may still be saving their work.
        context.instances.update(await context.host.adopt({s.id: s.engine for s in active}))
        adopted = {
            s.id: instance
            for s in active
            if (instance := context.instances.get(s.id))
            and not (s.ending and instance.guest.closed.done())
        }
        # Taken by a boot that the last server did not live to record.
        for (session_id,) in read.mounts.values("session_id"):
            if all(session.id != session_id for session in active):
                await self._mounts.abandon(session_id)

        for session in active:
            if instance := adopted.get(session.id):
                sandbox = read.sandboxes.one(id=session.sandbox_id)
                await self.sessions.go_live(session, sandbox, instance).adopt_commands()
                try:
                    await self.egress.apply(session.id, sandbox)
                except PinfoldError as error:
                    log.error(
                        "the policy of session %s could not be renewed: %s", session.id, error
                    )
        has_ports = sa.func.json_array_length(read.sandboxes.c.config, "$.ports") > 0
        for sandbox in read.sandboxes.all(has_ports):
            self.previews.expose(sandbox.id, sandbox.config.ports)
        overdue = [live.record for live in self.sessions.live.values() if live.is_overdue]
        # Together, since each virtual machine may take its time.
        await asyncio.gather(
            *(self._end(s, _LOST, failed=True) for s in active if s.ending or s.id not in adopted),
            *(self._end(s, timed_out(s), failed=False) for s in overdue if not s.ending),
        )
        await context.teardown.drain()
        await context.reclaimer.release(context.reclaimer.orphan_volumes())
        if active:
            log.info("adopted %d of %d sessions", len(adopted), len(active))

    async def _end(self, session: Session, reason: Reason, *, failed: bool) -> None:
        """One session that cannot be ended must not keep the server from starting."""
        try:
            await self.sandboxes.stop(session.project, session.id, reason, failed=failed)
        except Exception:
            self._supervisor.end(session, reason, failed=failed)


def _host_options(settings: Settings, found: HostNetwork) -> HostOptions:
    return HostOptions(
        storage_driver=settings.storage.driver,
        reserve_bytes=settings.storage.reserve,
        image_cache=settings.images.cache,
        max_image_bytes=settings.limits.image,
        insecure_registries=settings.images.insecure_registries,
        cgroup_parent=settings.engine.cgroup_parent,
        capacity=CapacityOptions(
            settings.capacity.memory, settings.capacity.reserve, settings.capacity.processes
        ),
        microvm=MicrovmOptions(
            allow_kvm=settings.engine.kvm,
            allow_emulation=settings.engine.emulation,
            patience_s=settings.engine.microvm_patience / 1000,
        ),
        network=NetworkOptions(
            exceptions=(*settings.network.exceptions, *found.exceptions),
            upstream_proxy=found.proxy,
            no_proxy=found.no_proxy,
            extra_ca_pem="".join(found.extra_cas),
            resolvers=settings.network.resolvers,
            proxy_resolves=settings.network.proxy_resolves,
            guarded_cidrs=settings.network.guarded,
        ),
    )
