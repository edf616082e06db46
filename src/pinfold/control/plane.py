"""Assembles the control plane, recovers what the last server left, and shuts it down."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator
from pathlib import Path

import sqlalchemy as sa

from pinfold.control.auth.oidc import OidcVerifier
from pinfold.control.auth.tokens import Tokens
from pinfold.control.builds.build import Parts
from pinfold.control.builds.context import Contexts
from pinfold.control.builds.failures import FailedSteps
from pinfold.control.builds.service import Builds
from pinfold.control.builds.steps.runner import StepRunner
from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import Quotas
from pinfold.control.catalog import Catalog
from pinfold.control.catalog.search import with_files
from pinfold.control.commands.fairness import Fairness
from pinfold.control.commands.followers import Followers
from pinfold.control.commands.history import CommandHistory
from pinfold.control.concurrency import Background, KeyedLocks
from pinfold.control.events.feed import Events
from pinfold.control.monitoring.activity import INTERVAL_MS, Activity
from pinfold.control.monitoring.audit import AuditLog
from pinfold.control.monitoring.health import Health
from pinfold.control.monitoring.limits import LimitWarnings
from pinfold.control.monitoring.stray_output import keep_short
from pinfold.control.monitoring.usage import ObjectCounts, Usage, count_objects, measure_usage
from pinfold.control.network.egress import Egress
from pinfold.control.network.host_network import load_host_network
from pinfold.control.network.previews import Previews
from pinfold.control.network.registries import Registries
from pinfold.control.network.subscription_store import SubscriptionStore
from pinfold.control.network.subscriptions import Subscriptions
from pinfold.control.sandboxes.commit import Committer
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.sandboxes.creation import SandboxCreator
from pinfold.control.sandboxes.pending import PendingBoots
from pinfold.control.sandboxes.policies import Policies
from pinfold.control.sandboxes.retention import Retention
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.sandboxes.supervisor import Supervisor, explain_kill
from pinfold.control.services.lineup import Lineups
from pinfold.control.services.logs import ServiceLogs
from pinfold.control.services.registry import Services
from pinfold.control.services.waking import Waker
from pinfold.control.sessions.boot import Booter
from pinfold.control.sessions.clock import Clock
from pinfold.control.sessions.engines import Engines
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.pool import Pool
from pinfold.control.sessions.registry import Sessions
from pinfold.control.sessions.saving import Saver
from pinfold.control.sessions.stop import Stopper
from pinfold.control.settings import Settings
from pinfold.control.ssh import Ssh
from pinfold.control.storage.backup_source import LiveBackupSource
from pinfold.control.storage.build_cache import BuildCache
from pinfold.control.storage.drive_files import DriveFiles
from pinfold.control.storage.drives import Drives
from pinfold.control.storage.export import Archives
from pinfold.control.storage.image_maker import ImageMaker
from pinfold.control.storage.images import Images
from pinfold.control.storage.memories import Memories
from pinfold.control.storage.mounts import Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.control.storage.snapshots import Snapshots
from pinfold.control.storage.volume_sizes import INTERVAL_S, VolumeSizes
from pinfold.control.terminals.registry import Terminals
from pinfold.control.vault import Vault
from pinfold.host.cgroups.envelope import CapacityOptions
from pinfold.host.engines.contract import Instance
from pinfold.host.engines.microvm.engine import MicrovmOptions
from pinfold.host.machine import Host, HostOptions
from pinfold.host.network import NetworkOptions
from pinfold.host.stores import Stores
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.machine.storage import Room
from pinfold.model.records import Reason, Session
from pinfold.model.units import SECOND_MS

log = logging.getLogger(__name__)

_LOST = Reason(
    "host_crashed", "Its processes were gone when the server started, as after a reboot or a crash."
)


class ControlPlane:
    """The server reaches every part of control through this object's public attributes."""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, home: Path, settings: Settings) -> AsyncIterator["ControlPlane"]:
        """Run control on a home whose lock the caller holds. Sandboxes outlive the block."""
        async with contextlib.AsyncExitStack() as stack:
            await (plane := cls())._start(home, settings, stack)
            yield plane

    async def _start(
        self, home: Path, settings: Settings, stack: contextlib.AsyncExitStack
    ) -> None:
        """Build each part from those before it, recover, and begin the regular work."""
        # Several parts share these.
        instances: dict[str, Instance] = {}  # By session, from its boot until it is killed.
        live: dict[str, LiveSession] = {}
        started: asyncio.Queue[LiveSession] = asyncio.Queue()
        shortage = asyncio.Event()
        locks, pending = KeyedLocks(), PendingBoots()
        usual_size = default_config(settings).resources
        self.settings = settings
        self.events = events = Events()

        # Open the home and the machine.
        host_network, vault = load_host_network(home), Vault(home)
        self._catalog = catalog = Catalog(home / "catalog", vault, settings, events)
        stack.callback(catalog.close)
        self.audit = await stack.enter_async_context(AuditLog.open(home / "logs" / "audit.db"))
        on_kill = functools.partial(explain_kill, live, shortage)
        self._host = host = await Host.open(home, _host_options(settings, host_network), on_kill)
        stack.push_async_callback(host.close)
        background = Background()
        stack.push_async_callback(background.close)

        # Build capacity, the warm pool and storage.
        quotas = Quotas(settings, catalog, host.images)
        self.admission = admission = Admission(settings, host.envelope, quotas, shortage)
        self._reclaimer = reclaimer = Reclaimer(catalog, host.volumes, background)
        stack.push_async_callback(reclaimer.drain)
        self.subscriptions = subscriptions = Subscriptions(
            SubscriptionStore(home / "subscriptions", vault),
            host.network,
            "".join(host_network.extra_cas),
        )
        stack.push_async_callback(subscriptions.close)
        egress = Egress(home, catalog, vault, host.network, host_network, subscriptions)
        self.egress = egress
        pool = Pool(settings, usual_size, catalog, host, reclaimer, admission, egress, background)
        self.images = images = Images(
            catalog, host, reclaimer, quotas, background, pool.give_up_image
        )
        self.registries = Registries(settings, host.network)
        self.image_maker = ImageMaker(usual_size, host, reclaimer, admission, egress, images)
        self.snapshots = snapshots = Snapshots(
            settings, catalog, host.volumes, reclaimer, quotas, instances
        )
        memories = Memories(catalog, vault, host, reclaimer, background)
        self.drives = drives = Drives(settings, catalog, host, reclaimer, quotas, instances)
        self._mounts = mounts = Mounts(settings, catalog, host, reclaimer, drives, instances)
        self.drive_files = DriveFiles(host, admission, reclaimer, drives, mounts)
        self.archives = Archives(
            settings, catalog, host, reclaimer, quotas, images, snapshots, drives
        )
        self.backup_source = LiveBackupSource(
            home, settings, Stores.of(home, host), reclaimer, locks, instances
        )
        build_cache = BuildCache(settings, catalog, host.volumes, reclaimer)
        self.volume_sizes = sizes = VolumeSizes(host.volumes)

        # Build previews and commands.
        self.previews = previews = Previews(vault)
        self._history = history = CommandHistory(catalog, home / "output", sizes)
        self.fairness, self.followers = Fairness(), Followers()
        self.terminals = Terminals(home, live, background)
        self.ssh = Ssh(host.openssh)

        # Build sessions.
        self.sessions = sessions = Sessions(catalog, history, live)
        self.engines = Engines(settings, usual_size, host, images)
        new_live = functools.partial(
            LiveSession, settings, history, self.fairness, background, egress.environment
        )
        lineups = Lineups(history, events, background)
        self._booter = booter = Booter(
            settings,
            catalog,
            host,
            admission,
            pool,
            reclaimer,
            history,
            mounts,
            memories,
            egress,
            instances,
            live,
            new_live,
            started,
            lineups.start,
            self.terminals.adopt,
        )
        saver = Saver(
            settings,
            catalog,
            host,
            reclaimer,
            admission,
            history,
            mounts,
            snapshots,
            memories,
            instances,
        )
        stopper = Stopper(
            settings,
            catalog,
            host,
            reclaimer,
            admission,
            pool,
            history,
            mounts,
            snapshots,
            previews,
            saver,
            instances,
            live,
        )
        clock = Clock(home / "clock.json", catalog, live)

        # Build sandboxes.
        self.policies = policies = Policies(vault, images, booter, egress)
        self.sandboxes = sandboxes = Sandboxes(
            settings,
            catalog,
            locks,
            pending,
            reclaimer,
            snapshots,
            memories,
            policies,
            egress,
            previews,
            sessions,
            booter,
            stopper,
            saver,
        )
        self.creation = SandboxCreator(
            settings,
            catalog,
            locks,
            pending,
            quotas,
            admission,
            images,
            snapshots,
            memories,
            policies,
            previews,
            booter,
            sandboxes,
        )
        self.committer = Committer(images, self.image_maker, snapshots, sandboxes)
        self.services = Services(catalog, history, background, sessions, sandboxes, lineups)
        self.service_logs = ServiceLogs(history, self.fairness, sessions, sandboxes, lineups)
        self.waker = Waker(
            settings, self.audit, background.group(), sessions, sandboxes, self.services
        )
        self._supervisor = Supervisor(
            catalog, host.volumes, host.network, background, locks, clock, sessions, sandboxes
        )
        self.retention = Retention(
            settings,
            catalog,
            events,
            clock,
            reclaimer,
            images,
            snapshots,
            drives,
            sandboxes,
            build_cache,
        )

        # Build what turns Dockerfiles into images.
        parts = Parts(
            settings,
            host,
            reclaimer,
            admission,
            images,
            self.registries,
            self.image_maker,
            policies,
            build_cache,
            Contexts(settings, host, reclaimer, quotas, build_cache),
            FailedSteps(catalog, host, reclaimer, snapshots),
            StepRunner(host, reclaimer, egress, drives),
        )
        self.builds = Builds(parts)
        stack.push_async_callback(self.builds.close)

        # Build tokens and monitoring.
        oidc = OidcVerifier(settings, host_network, background)
        self.tokens = Tokens(catalog, events, host.images, oidc)
        self.health = Health(home, catalog, host.volumes)
        self.activity = Activity(live, instances)
        self.limits = LimitWarnings(
            home, settings, catalog, events, host.volumes, sizes, quotas, live
        )

        await clock.follow()
        background.start(self._supervisor.watch_sessions(started))
        await self._recover(instances)

        # Begin the regular work. Each number is a job's interval in seconds.
        stack.push_async_callback(pool.close)
        pool.start(shortage)
        background.repeat(clock.follow, 1)
        background.repeat(self._supervisor.enforce_disk_limits, 1)
        background.repeat(admission.enforce_capacity, 1, at_once=True)
        background.repeat(self.activity.sample_usage, INTERVAL_MS / SECOND_MS, at_once=True)
        background.repeat(self.tokens.end_expired_requests, 1)
        background.repeat(subscriptions.write_unsaved, 1)
        background.repeat(self.tokens.prune, 60, at_once=True)
        background.repeat(self.retention.announce_expiries, 60)
        background.repeat(self.retention.collect, 600)
        background.repeat(self.waker.forget_old_wakes, 600)
        background.repeat(history.trim_output, 1)
        background.repeat(self.limits.update, 1, at_once=True)
        background.repeat(sizes.measure_due, INTERVAL_S)
        background.repeat(host.balance_processors, 1)
        background.repeat(functools.partial(keep_short, home / "logs" / "stderr.log"), 1)
        background.start(history.sweep())
        background.start(self.audit.write_regularly())

    async def _recover(self, instances: dict[str, Instance]) -> None:
        """Adopt the sessions that still run, end the others, and delete what nothing names."""
        read = self._catalog.read
        active = with_files(read.sessions)
        # These include sessions that were being stopped, whose processes may still be saving work.
        instances.update(await self._host.adopt({s.id: s.engine for s in active}))
        adopted = {
            s.id: s
            for s in active
            if s.id in instances and not (s.ending and instances[s.id].guest.closed.done())
        }
        # Mounts with no session were taken by a boot that the last server died before recording.
        for (session_id,) in read.mounts.values("session_id"):
            if all(session.id != session_id for session in active):
                await self._mounts.abandon(session_id)
        for session in adopted.values():
            await self._booter.adopt(session)
        has_ports = sa.func.json_array_length(read.sandboxes.c.config, "$.ports") > 0
        for sandbox in read.sandboxes.all(has_ports):
            self.previews.expose(sandbox.id, sandbox.config.ports)
        overdue = [
            (live.record, live.keep_alive.reason_to_stop())
            for live in self.sessions.live.values()
            if live.keep_alive.is_overdue()
        ]
        # They end together, since each virtual machine may take its time.
        await asyncio.gather(
            *(self._end(s, _LOST, failed=True) for s in active if s.ending or s.id not in adopted),
            *(self._end(s, reason, failed=False) for s, reason in overdue if not s.ending),
        )
        await self.retention.drop_unfinished_forks()
        await self._reclaimer.drain()
        await self._reclaimer.release(await self._reclaimer.orphan_volumes())
        if active:
            log.info("adopted %d of %d sessions", len(adopted), len(active))

    async def _end(self, session: Session, reason: Reason, *, failed: bool) -> None:
        """End a session. On failure, retry in the background, so that the server still starts."""
        try:
            await self.sandboxes.stop(session.project, session.id, reason, failed=failed)
        except Exception:
            self._supervisor.end(session, reason, failed=failed)

    async def usage(self, project: str | None) -> Usage:
        return await measure_usage(self._catalog, self._host, self._history, project)

    async def count_objects(self) -> ObjectCounts:
        return await self._catalog.scan(count_objects)

    def room(self) -> Room:
        return self._host.volumes.room()

    async def stop_sessions(self) -> None:
        reason = Reason("server_stopped", "The server was stopped, with its sandboxes.")
        records = [live.record for live in self.sessions.live.values()]
        stops = (self.sandboxes.stop(each.project, each.id, reason) for each in records)
        await asyncio.gather(*stops, return_exceptions=True)


def _host_options(settings: Settings, found: HostNetwork) -> HostOptions:
    return HostOptions(
        storage_driver=settings.storage.driver,
        reserve_bytes=settings.storage.reserve,
        image_cache=settings.images.cache,
        max_image_bytes=settings.limits.image,
        insecure_registries=settings.images.insecure_registries,
        mirrors=found.mirrors,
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
