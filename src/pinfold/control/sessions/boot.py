"""Boots sessions, and adopts those of an earlier server. `stop.py` ends them."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import require_disk_space
from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.commands.copies import placing_commands
from pinfold.control.commands.history import CommandHistory
from pinfold.control.concurrency import cancellable
from pinfold.control.events import notices
from pinfold.control.network.egress import Egress
from pinfold.control.sessions import sources
from pinfold.control.sessions.engines import require_engine, require_pausing
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.pool import Pool
from pinfold.control.sessions.saving import as_clause
from pinfold.control.sessions.stop import end_pause
from pinfold.control.sessions.unbound import Recipe, UnboundSession
from pinfold.control.settings import Settings
from pinfold.control.storage.memories import Memories
from pinfold.control.storage.mounts import Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.cancellation import meanwhile
from pinfold.host.engines.contract import Instance
from pinfold.host.engines.pausing import RestoreError
from pinfold.host.guest.internal_commands import run_internal_command
from pinfold.host.guest.link import Guest
from pinfold.host.machine import Host
from pinfold.model.egress.policy import Source, without_secrets
from pinfold.model.errors import (
    ExecutableNotFoundError,
    PinfoldError,
    SandboxStoppedError,
    UnavailableError,
)
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.execution import Identity, Program
from pinfold.model.machine.images import Image
from pinfold.model.records import (
    BaseImage,
    Command,
    Memory,
    Mount,
    Reason,
    Sandbox,
    SandboxConfig,
    Session,
    Snapshot,
)
from pinfold.model.sequence import next_in_sequence
from pinfold.model.services import Service
from pinfold.model.units import MINUTE_MS, now_ms

log = logging.getLogger(__name__)

_MAX_HOSTNAME = 63
_RESTORED = Reason("restored", "Its processes carry on.")
_LOST = "Its saved processes could not be restored, so they are gone: {}. Its files are whole."


@dataclasses.dataclass(frozen=True, slots=True)
class _Past:
    """This says which earlier processes a boot carries on, or why it cannot."""

    paused: Session | None
    """The sandbox's last session, if that was paused."""
    restore: Reason | None
    memory: Memory | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Booter:
    """Admits a boot, takes an unbound session from the pool, and binds it to a sandbox."""

    _settings: Settings
    _catalog: Catalog
    _host: Host
    _admission: Admission
    _pool: Pool
    _reclaimer: Reclaimer
    _history: CommandHistory
    _mounts: Mounts
    _memories: Memories
    _egress: Egress
    _instances: dict[str, Instance]
    _live: dict[str, LiveSession]
    _new_live_session: Callable[[Session, Image, Guest], LiveSession]
    _started: asyncio.Queue[LiveSession]
    """The queue of new sessions, from which the supervisor takes each to watch until it ends."""
    _start_services: Callable[[LiveSession, Sequence[Service]], None]
    _adopt_terminals: Callable[[LiveSession], None]

    def check(self, project: str, config: SandboxConfig) -> None:
        """Refuse a session that could not start just now, before any work is done for it."""
        require_disk_space(self._host.volumes)
        self._mounts.check(project, config.mounts)

    async def prepare_pausing(self, project: str, engine: EngineName) -> None:
        """Refuse a pausable sandbox where there can be none, and fetch what pausing needs."""
        require_pausing(self._settings, project)
        await self._host.pausing(engine).prepare(log.info)

    async def boot(
        self,
        sandbox: Sandbox,
        snapshot: Snapshot | None,
        source: Source | None = None,
        memory: Memory | None = None,
    ) -> Sandbox:
        """Start a session, and record it with its sandbox. A failure leaves nothing of either.

        It carries on the processes of `memory`. If they cannot be restored, it starts from the
        files alone, and its `restore` says why.

        The caller holds the sandbox's lock, and has pinned the memory, and the snapshot or else the
        image.
        """
        self.check(sandbox.project, sandbox.config)
        require_engine(self._settings, sandbox.project, sandbox.config.engine, snapshot)
        paused, restore = self._paused_session(sandbox), None
        try:
            if memory and not self._settings.engine.of(sandbox.project).pausing:
                raise RestoreError("The server's operator has turned pausing off.")
            if memory:
                return await self._boot(sandbox, snapshot, None, _Past(paused, _RESTORED, memory))
            if paused:
                raise RestoreError("No backup holds memory, and this is a restored one.")
        except RestoreError as error:
            restore = Reason("processes_lost", _LOST.format(as_clause(error)))
            log.warning("%s/%s: %s", sandbox.project, sandbox.name, restore.message)
        return await self._boot(sandbox, snapshot, source, _Past(paused, restore))

    def _paused_session(self, sandbox: Sandbox) -> Session | None:
        if sandbox.status == "pending":
            return None
        session = self._catalog.read.sessions.one(id=sandbox.session_id)
        return session if session.is_paused else None

    async def _boot(
        self, sandbox: Sandbox, snapshot: Snapshot | None, source: Source | None, past: _Past
    ) -> Sandbox:
        config, files, memory = sandbox.config, snapshot.volume if snapshot else None, past.memory
        may_pause = config.pausable and self._settings.engine.of(sandbox.project).pausing
        base = BaseImage(sandbox.image_name, sandbox.image_digest)
        recipe = Recipe(config.engine, base, config.resources, files, may_pause or bool(memory))
        image, is_new = self._host.images.get(sandbox.image_digest), sandbox.status == "pending"
        # The restored processes take as much as their dump, which may have to be decrypted first.
        extra_bytes = memory.size_bytes * (2 - self._memories.is_open(memory)) if memory else 0
        async with (
            self._admission.admitted(sandbox.project, config, extra_bytes=extra_bytes),
            self._pool.take(recipe, is_new=is_new, has_drives=bool(config.mounts)) as unbound,
            contextlib.AsyncExitStack() as plain,
        ):
            session = draft_session(sandbox, unbound.name, unbound.volume, image.cwd)
            try:
                mounts = await self._mounts.acquire(session, config.mounts, memory)
                if memory:
                    sandbox = dataclasses.replace(sandbox, authority=memory.authority)
                    await self._mounts.wait_for_readers(session)
                    opening = plain.enter_async_context(self._memories.opened(memory))
                    configure = functools.partial(self._egress.apply, session.id, sandbox)
                    instance = self._instances[session.id] = await unbound.restore(
                        recipe, mounts, opening, _hostname(sandbox), configure
                    )
                    if not self._egress.needs_own_stores(memory.config.network):
                        await self._egress.extend_trust(instance.guest, image, sandbox)
                else:
                    sandbox = await self._bind(unbound, recipe, sandbox, session, mounts)
                    instance = self._instances[session.id]
                if source:
                    await self._fetch(source, instance.guest, session, sandbox, image)
                now = now_ms()
                session = dataclasses.replace(
                    session,
                    created_at=now,
                    updated_at=now,
                    sequence=next_in_sequence(),
                    accelerator=instance.accelerator,
                    pausable=recipe.pausable,
                    restore=past.restore,
                )
                sandbox, released = await self._record(sandbox, session, past)
            except Exception as error:
                await unbound.discard()
                self._instances.pop(session.id, None)
                await self._mounts.abandon(session.id)
                if isinstance(error, SandboxStoppedError):
                    # Clients take a 410 here to mean that the sandbox's files are lost.
                    raise UnavailableError("The sandbox died while it was starting.") from error
                raise
            unbound.hand_over()
            live = self._go_live(session, sandbox, mounts)
            try:
                if memory:
                    await live.adopt_commands()
                    if config.engine == "microvm" and memory.volume and not (mounts or past.paused):
                        self._memories.keep_open(memory, until=live.closed)
            finally:
                self._hand_on(live, sandbox)  # It is recorded, so it must not miss its deadline.
        await self._reclaimer.release(released)
        log.info("session %s of %s/%s started", session.id, sandbox.project, sandbox.name)
        return sandbox

    async def _bind(
        self,
        unbound: UnboundSession,
        recipe: Recipe,
        sandbox: Sandbox,
        session: Session,
        mounts: list[Mount],
    ) -> Sandbox:
        """Boot an instance from files, and return the sandbox with the CA that it trusts."""
        authority = None if sandbox.status == "pending" else sandbox.authority
        instance = self._instances[session.id] = await unbound.boot(recipe, mounts, authority)
        sandbox = dataclasses.replace(sandbox, authority=unbound.authority)
        async with meanwhile(self._egress.apply(session.id, sandbox)):
            await unbound.write_etc_files(recipe.image, sandbox.config.network)
            instance.bind(_hostname(sandbox), recipe.resources)
        if mounts:
            await self._mounts.wait_for_readers(session)
            user = self._host.images.get(sandbox.image_digest).user
            await self._host.attach(instance, mounts, user=user)
        return sandbox

    async def _record(
        self, sandbox: Sandbox, session: Session, past: _Past
    ) -> tuple[Sandbox, list[str]]:
        """Record a boot and the fate of earlier commands. Also return the released volumes."""
        paused, place, lost = past.paused, None, list[Command]()

        def record(tables: Transaction) -> tuple[Sandbox, list[str]]:
            if paused:
                end_pause(tables, paused, lost)
            if paused and past.memory:
                old = {"sandbox_id": sandbox.id, "session_id": paused.id}
                tables.commands.update_where(old, session_id=session.id)
            if place:
                place(tables)
            return _record_boot(tables, sandbox, session), tables.released

        async with contextlib.AsyncExitStack() as stack:
            if past.memory and not paused:
                dump = await stack.enter_async_context(self._memories.opened(past.memory))
                placing = placing_commands(self._history, dump.commands, session)
                place = await stack.enter_async_context(placing)
            elif paused and past.restore and not past.memory:
                lost = self._history.cut_short(paused, past.restore)
            return await self._catalog.write(record)

    async def adopt(self, session: Session) -> None:
        """Take over a session whose instance has outlived the server that booted it."""
        sandbox = self._catalog.read.sandboxes.one(id=session.sandbox_id)
        self._admission.adopt(session)
        live = self._go_live(session, sandbox, self._mounts.of_session(session.id))
        await live.adopt_commands()
        live.keep_alive.note_use()  # Its visitors and clients get time to come back.
        # Without its commands, the supervisor could take the session for idle and overdue.
        self._hand_on(live, sandbox)
        try:
            await self._egress.apply(session.id, sandbox)
        except PinfoldError as error:
            log.error("the policy of session %s could not be renewed: %s", session.id, error)

    async def run_script(self, base: BaseImage, engine: EngineName, script: str) -> str:
        """Return what a script prints in a throwaway session, which has no sandbox and no network.

        The caller has pinned the image. If the image has no shell, the result is empty.
        """
        recipe = Recipe(engine, base, self._pool.usual_size)
        image = self._host.images.get(base.digest)
        env = {**self._egress.variables, **image.env}
        program = Program(
            ["sh", "-c", script], Identity(image.user), "/", env, timeout_ms=MINUTE_MS
        )
        async with (
            self._admission.admitted_briefly(engine),
            self._pool.take(recipe) as unbound,
        ):
            try:
                instance = await unbound.boot(recipe)
                instance.bind("sandbox", recipe.resources)
                await unbound.write_etc_files(base)
                with contextlib.suppress(ExecutableNotFoundError):
                    return (await cancellable(run_internal_command(instance.guest, program))).stdout
                return ""
            finally:
                await unbound.discard()

    async def _fetch(
        self, source: Source, guest: Guest, session: Session, sandbox: Sandbox, image: Image
    ) -> None:
        """Fetch a new sandbox's source, allowing its host only during the fetch."""
        egress = self._egress
        own, submodules = sources.access_for(source), sources.access_for_submodules(source)
        await egress.apply(session.id, sandbox, first=own, last=submodules)
        env = {**egress.variables, **image.env, **session.env}
        last_refusal = functools.partial(egress.last_refusal, session.id)
        await cancellable(sources.fetch(guest, source, image, env, last_refusal))
        await egress.apply(session.id, sandbox)

    def _go_live(self, session: Session, sandbox: Sandbox, mounts: list[Mount]) -> LiveSession:
        image = self._host.images.get(session.image_digest)
        guest = self._instances[session.id].guest
        live = self._live[session.id] = self._new_live_session(session, image, guest)
        live.persistent, live.has_drives = sandbox.config.persistent, bool(mounts)
        live.keep_alive.idle_ms = sandbox.config.idle_ms
        return live

    def _hand_on(self, live: LiveSession, sandbox: Sandbox) -> None:
        """Have a session supervised and its services run, neither of which its boot waits for."""
        self._started.put_nowait(live)
        self._adopt_terminals(live)
        self._start_services(live, sandbox.config.services)


def draft_session(sandbox: Sandbox, session_id: str, volume: str | None, cwd: str) -> Session:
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
        cwd=cwd,
        env=sandbox.config.env,
        network=without_secrets(sandbox.config.network),
        volume=volume,
        requested_at=now,
        created_at=now,
        updated_at=now,
        engine=sandbox.config.engine,
        source_snapshot_id=sandbox.snapshot_id,
    )


def _hostname(sandbox: Sandbox) -> str:
    return sandbox.name.replace("_", "-")[:_MAX_HOSTNAME].strip("-") or "sandbox"


def _record_boot(tables: Transaction, sandbox: Sandbox, session: Session) -> Sandbox:
    now, is_new = session.created_at, sandbox.status == "pending"
    # A writer's `version` applies only once. Its later sessions start from the latest version.
    mounts = {
        path: dataclasses.replace(each, version=None) if each.commits else each
        for path, each in sandbox.config.mounts.items()
    }
    config = dataclasses.replace(sandbox.config, mounts=mounts)
    sandbox = dataclasses.replace(
        sandbox,
        config=config,
        cwd=session.cwd,
        session_id=session.id,
        status="running",
        updated_at=now,
        status_updated_at=now,
    )
    if is_new:
        tables.notices.append(notices.of_sandbox("sandbox.created", sandbox))
    else:
        tables.sandboxes.delete(id=sandbox.id)
    tables.sandboxes.insert(sandbox)
    tables.sessions.insert(session)
    what = f"started. {session.restore.message}" if session.restore else "started."
    tables.notices.append(notices.of_session("session.started", session, what))
    if session.source_snapshot_id:
        tables.snapshots.update(session.source_snapshot_id, last_used_at=now)
    return sandbox
