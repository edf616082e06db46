"""The registry adds, finds, restarts and removes the services of sandboxes."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass

from pinfold.control.accounts.actor import Actor
from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.commands.history import CommandHistory
from pinfold.control.concurrency import Background
from pinfold.control.events import notices
from pinfold.control.sandboxes.service import Sandboxes
from pinfold.control.services import waiting
from pinfold.control.services.definitions import ServiceRequest, define
from pinfold.control.services.lineup import Lineups
from pinfold.control.services.runner import Runner
from pinfold.control.services.runs import is_listening, is_over
from pinfold.control.sessions.live import LiveSession
from pinfold.control.sessions.registry import Sessions
from pinfold.host.cancellation import uninterrupted
from pinfold.model.errors import (
    ConflictError,
    ForbiddenError,
    InvalidRequestError,
    NotFoundError,
    PinfoldError,
    SandboxStoppedError,
)
from pinfold.model.records import Command, Reason, Sandbox
from pinfold.model.sequence import next_in_sequence
from pinfold.model.services import Service, ServiceStatus
from pinfold.model.units import now_ms


@dataclass(frozen=True, slots=True)
class ServiceState:
    """This is a service together with how it is doing."""

    service: Service
    status: ServiceStatus = "stopped"
    run: Command | None = None
    """The latest run in the running session."""
    restarts: int = 0
    failure: Reason | None = None


@dataclass(frozen=True, slots=True)
class Services:
    """Changes a sandbox's services under its lock, and waits for them outside it.

    Where a call takes a `user`, that is the one whom the caller's token is limited to, or None.
    """

    _catalog: Catalog
    _history: CommandHistory
    _background: Background
    _sessions: Sessions
    _sandboxes: Sandboxes
    _lineups: Lineups

    def states(self, sandbox: Sandbox, user: str | None) -> list[ServiceState]:
        services = sandbox.config.services
        return [self._state(sandbox, each) for each in services if user in (None, each.user)]

    def get(self, sandbox: Sandbox, name: str, user: str | None) -> ServiceState:
        service = sandbox.config.service_named(name)
        if service is None or user not in (None, service.user):
            raise NotFoundError(
                f"The sandbox {sandbox.name!r} has no service {name!r}. "
                f"`pinfold service ls {sandbox.name}` lists them."
            )
        return self._state(sandbox, service)

    async def add(
        self, sandbox: Sandbox, request: ServiceRequest, *, replace: bool, wait_ms: int | None
    ) -> ServiceState:
        """Add a service to a running sandbox. A new one that fails during the wait is not kept."""
        name = request.service.name
        # The guest is asked before the lock is taken, or it could hold up its own stop.
        live = self._sessions.running(sandbox.project, sandbox.session_id)
        request = dataclasses.replace(request, service=await _as_its_actor(live, request.service))
        busy_port = await _port_in_the_way(live, sandbox, request)
        async with self._locked(sandbox) as sandbox:
            live = self._sessions.running(sandbox.project, sandbox.session_id)
            services, old = sandbox.config.services, sandbox.config.service_named(name)
            service = define(request, live.image, _other_services(sandbox, name))
            if old and old != service:
                _require_replaceable(old, service, replace=replace)
            if old != service:
                if busy_port and busy_port == service.port and not (old and old.port == busy_port):
                    raise ConflictError(
                        f"port: another process listens on {service.port}. End it first: "
                        f"`pinfold ps {sandbox.name}` lists the commands.",
                        code="port_taken",
                    )
                by_name = {each.name: each for each in services} | {name: service}
                await self._save(
                    sandbox, [*by_name.values()], lambda: self._lineups.of(live).run(service)
                )
            runner = self._runner(sandbox, name)
        try:
            return await self._started(runner, service.user if service.confined else None, wait_ms)
        except InvalidRequestError as error:
            if old is None:
                await self._remove(sandbox, lambda each: each.sequence == service.sequence)
                error.message += " The service was not added."
            raise

    async def restart(
        self, sandbox: Sandbox, name: str, user: str | None, *, wait_ms: int | None
    ) -> ServiceState:
        """Stop a service of a running sandbox gracefully, and start it again at once."""
        async with self._locked(sandbox) as sandbox:
            service = self.get(sandbox, name, user).service
            live = self._sessions.running(sandbox.project, sandbox.session_id)
            runner = self._lineups.of(live).run(service)
        return await self._started(runner, user, wait_ms)

    async def remove(self, sandbox: Sandbox, name: str, user: str | None) -> ServiceState:
        """Stop a service gracefully, and delete it with its log."""
        service = self.get(sandbox, name, user).service
        if user and not service.confined:
            raise _not_theirs(name)
        await self._remove(sandbox, lambda each: each.sequence == service.sequence)
        return ServiceState(service)

    async def remove_users(self, sandbox: Sandbox, user: str) -> None:
        """Remove the services of a user who is gone, so that no later namesake inherits them."""
        await self._remove(sandbox, lambda each: each.user == user, waits=False)

    async def wait(
        self, sandbox: Sandbox, name: str, user: str | None, *, for_end: bool, wait_ms: int
    ) -> ServiceState:
        """Wait until a service is ready, or else until it has ended for good or the time is up."""
        self.get(sandbox, name, user)
        runner = self._runner(sandbox, name)
        with _while_theirs(runner, user):
            await (waiting.until_ended if for_end else waiting.until_ready)(runner, wait_ms)
        return _state_of(runner)

    async def wait_for_port(self, sandbox: Sandbox, port: int) -> None:
        """Wait until the service on a port of a running sandbox is ready, if it has one there.

        This raises `service_failed` once the service has ended for good or is in a crash loop. The
        caller limits the wait.
        """
        if service := sandbox.config.service_on(port):
            await waiting.until_visitable(self._runner(sandbox, service.name))

    async def _started(self, runner: Runner, user: str | None, wait_ms: int | None) -> ServiceState:
        with _while_theirs(runner, user):
            if wait_ms is not None:
                await waiting.until_started(runner, wait_ms)
        return _state_of(runner)

    def _state(self, sandbox: Sandbox, service: Service) -> ServiceState:
        runner = self._lineups.runner(sandbox.session_id, service.name)
        return _state_of(runner) if runner else ServiceState(service)

    def _runner(self, sandbox: Sandbox, name: str) -> Runner:
        self._sessions.running(sandbox.project, sandbox.session_id)
        if runner := self._lineups.runner(sandbox.session_id, name):
            return runner
        raise SandboxStoppedError(f"The service {name!r} has stopped.")

    async def _remove(
        self, sandbox: Sandbox, is_doomed: Callable[[Service], bool], *, waits: bool = True
    ) -> None:
        removals: list[asyncio.Task[None]] = []

        async def clear(name: str, stopping: asyncio.Task[None] | None, before: int) -> None:
            if stopping:
                await stopping
            await self._history.forget_runs(sandbox.id, name, before)
            self._lineups.announce_change(sandbox.id)

        def stop_each() -> None:
            live = self._sessions.live.get(sandbox.session_id)
            for name in doomed:
                is_kept = live and self._lineups.runner(sandbox.session_id, name)
                stopping = self._lineups.of(live).remove(name) if live and is_kept else None
                removals.append(self._background.start(clear(name, stopping, next_in_sequence())))

        async with self._locked(sandbox) as sandbox:
            services = sandbox.config.services
            if doomed := [each.name for each in services if is_doomed(each)]:
                await self._save(sandbox, [s for s in services if s.name not in doomed], stop_each)
        if removals and waits:
            await asyncio.wait(removals)

    async def _save(
        self, sandbox: Sandbox, services: Sequence[Service], act: Callable[[], object]
    ) -> None:
        """Store a sandbox's services and then `act` on that. A cancellation cannot part the two."""
        config = dataclasses.replace(sandbox.config, services=tuple(services))

        def change(tables: Transaction) -> None:
            tables.sandboxes.update(sandbox.id, config=config, updated_at=now_ms())
            tables.notices.append(notices.of_sandbox("sandbox.updated", sandbox))

        async def save_and_act() -> None:
            await self._catalog.write(change)
            act()

        await uninterrupted(save_and_act())

    @contextlib.asynccontextmanager
    async def _locked(self, sandbox: Sandbox) -> AsyncIterator[Sandbox]:
        """Lock a sandbox and yield its latest record, unless its name has changed hands."""
        async with self._sandboxes.settled(sandbox.project, sandbox.name) as latest:
            if latest.id != sandbox.id:
                raise NotFoundError(f"The sandbox {sandbox.name!r} was deleted.")
            yield latest


def _state_of(runner: Runner) -> ServiceState:
    run = runner.run.record if runner.run else None
    if run and runner.run and not is_over(runner.run, runner.service):
        run = dataclasses.replace(run, exit_code=None)
    return ServiceState(runner.service, runner.status, run, runner.restarts, runner.failure)


@contextlib.contextmanager
def _while_theirs(runner: Runner, user: str | None) -> Iterator[None]:
    """Withhold the outcome of a user's wait if another's service has taken the place of theirs."""

    def check() -> None:
        if user not in (None, runner.service.user):
            raise NotFoundError(f"The service {runner.service.name!r} was replaced.") from None

    try:
        yield
    except PinfoldError:
        check()
        raise
    check()


def _other_services(sandbox: Sandbox, name: str) -> list[Service]:
    return [each for each in sandbox.config.services if each.name != name]


async def _port_in_the_way(
    live: LiveSession, sandbox: Sandbox, request: ServiceRequest
) -> int | None:
    """Return the port that a request asks for if something listens on it, and no service has it."""
    port = define(request, live.image, _other_services(sandbox, request.service.name)).port
    is_unclaimed = port and not sandbox.config.service_on(port)
    return port if is_unclaimed and await is_listening(live, port) else None


async def _as_its_actor(live: LiveSession, service: Service) -> Service:
    """Check that the service's user exists, and record root and the administrator as such."""
    actor = await Actor.of(live, service.user, sudo=service.sudo, confined=service.confined)
    return dataclasses.replace(service, user=service.user if actor.user else None, sudo=actor.sudo)


def _require_replaceable(old: Service, new: Service, *, replace: bool) -> None:
    if not replace:
        raise ConflictError(
            f"The sandbox has a different service {old.name!r}. Pick another name, or replace it.",
            code="service_exists",
        )
    if new.confined and not (old.confined and old.user == new.user):
        raise _not_theirs(old.name)


def _not_theirs(name: str) -> ForbiddenError:
    return ForbiddenError(
        f"This token's user did not add the service {name!r}, so it cannot replace or remove it."
    )
