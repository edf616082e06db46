"""A lineup is the services of one session, which start in order and stop in the reverse."""

import asyncio
import contextlib
import itertools
import signal
import weakref
from collections.abc import Callable, Sequence

from pinfold.control.commands.history import CommandHistory
from pinfold.control.concurrency import Background
from pinfold.control.events.feed import Events
from pinfold.control.services.runner import Runner
from pinfold.control.sessions.live import LiveSession
from pinfold.model.services import Service

LONGEST_STOP_S = 200
"""The time that all services have to stop. Clients and systemd give a whole stop five minutes."""


class Lineup:
    """Has a runner for each of a session's services, and for any that is still being removed."""

    def __init__(self, new_runner: Callable[[Service], Runner]) -> None:
        self.runners: dict[str, Runner] = {}
        """The runners by their services' names, in the order in which they start."""
        self._new_runner = new_runner

    def place(self, service: Service) -> Runner:
        """Return the runner of a service. That of a new one comes last."""
        runner = self.runners.get(service.name) or self._new_runner(service)
        if runner.status == "stopped":
            del self.runners[service.name]
        return self.runners.setdefault(service.name, runner)

    def run(self, service: Service) -> Runner:
        """Start a service anew once those before it listen, so that an app finds its database."""
        runner = self.place(service)
        # The order is checked at each turn, since one that is added again meanwhile comes last, and
        # the two would wait for each other.
        earlier = (each for each in self._before(runner) if each in self._before(runner))
        runner.restart(service, after=earlier)
        return runner

    def remove(self, name: str) -> asyncio.Task[None]:
        """Stop a service, and return the task that ends when its processes have."""

        def forget(_: object) -> None:
            if runner.status == "stopped":
                self.runners.pop(name, None)

        runner = self.runners[name]
        (stopping := runner.stop()).add_done_callback(forget)
        return stopping

    async def stop(self) -> None:
        runners = [*self.runners.values()]
        for runner in runners:
            runner.abandon()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_STOP_S):
                for runner in reversed(runners):
                    await asyncio.shield(runner.stop())

    def _before(self, runner: Runner) -> list[Runner]:
        return [*itertools.takewhile(lambda each: each is not runner, self.runners.values())]


class Lineups:
    """Keeps the lineup of each running session that has services. Others cost nothing here."""

    def __init__(self, history: CommandHistory, events: Events, background: Background) -> None:
        self._history = history
        self._events = events
        self._background = background
        self._by_session: dict[str, Lineup] = {}
        self._changes = weakref.WeakValueDictionary[str, asyncio.Event]()

    def runner(self, session_id: str, name: str) -> Runner | None:
        lineup = self._by_session.get(session_id)
        return lineup.runners.get(name) if lineup else None

    def of(self, live: LiveSession) -> Lineup:
        """Return a session's lineup, which lasts for as long as its guest does."""
        session = live.record

        def new_runner(service: Service) -> Runner:
            return Runner(service, live, self._events, self._background, on_run)

        def on_run() -> None:
            self.announce_change(session.sandbox_id)

        def drop(_: object) -> None:
            for runner in self._by_session.pop(session.id).runners.values():
                runner.abandon()

        if (lineup := self._by_session.get(session.id)) is None:
            lineup = self._by_session[session.id] = Lineup(new_runner)
            live.stop_services = lineup.stop
            live.closed.add_done_callback(drop)
        return lineup

    def start(self, live: LiveSession, services: Sequence[Service]) -> None:
        """Run a session's services in the background, taking over those that it has started."""
        session, names = live.record, {service.name for service in services}
        for command in live.running_commands():
            if command.record.service and command.record.service not in names:
                # The last server ended while it was removing this service.
                live.signal(command, signal.SIGKILL, "all")
        for service in services:
            kept = self._history.runs(session.sandbox_id, service.name)
            if runs := [each for each in kept if each.session_id == session.id]:
                runner = self.of(live).place(service)
                runner.restarts = len(runs) - 1
                runner.adopt(live.running_command(runs[-1].id) or self._history.reopen(runs[-1]))
                self.announce_change(session.sandbox_id)
            else:
                self.of(live).run(service)

    def next_change(self, sandbox_id: str) -> asyncio.Event:
        """Return an event that is set when one of a sandbox's services starts or is removed."""
        return self._changes.setdefault(sandbox_id, asyncio.Event())

    def announce_change(self, sandbox_id: str) -> None:
        if change := self._changes.pop(sandbox_id, None):
            change.set()
