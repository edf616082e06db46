"""A lineup is the services of one session, which start in order and stop in the reverse."""

import asyncio
import contextlib
from collections.abc import Sequence

from pinfold.control.commands.history import CommandHistory
from pinfold.control.concurrency import Background
from pinfold.control.events.feed import Events
from pinfold.control.services.runner import Runner
from pinfold.control.sessions.live import LiveSession
from pinfold.model.services import Service

TURN_S = 30
"""The longest that a service whose port does not listen yet holds up those after it."""


class Lineup:
    """Has a runner for each of a session's services."""

    def __init__(self, live: LiveSession, events: Events, background: Background) -> None:
        self.runners: dict[str, Runner] = {}
        """The runners by their services' names, in the order in which they start."""
        self._live = live
        self._events = events
        self._background = background

    def put(self, service: Service) -> Runner:
        """Give a service a new runner that has yet to begin. Stop any earlier one first."""
        runner = Runner(service, self._live, self._events, self._background)
        self.runners[service.name] = runner
        return runner

    async def begin_in_order(self, runners: Sequence[Runner]) -> None:
        """Start each service once those before it listen, so that an app finds its database."""
        for runner in runners:
            if runner.status != "stopped":
                runner.begin()
                await _take_turn(runner)

    async def stop(self) -> None:
        runners = [*self.runners.values()]
        for runner in runners:
            await runner.halt()
        for runner in reversed(runners):
            await runner.stop()


class Lineups:
    """Keeps the lineup of each running session that has services. Others cost nothing here."""

    def __init__(self, history: CommandHistory, events: Events, background: Background) -> None:
        self._history = history
        self._events = events
        self._background = background
        self._by_session: dict[str, Lineup] = {}

    def runner(self, session_id: str, name: str) -> Runner | None:
        lineup = self._by_session.get(session_id)
        return lineup.runners.get(name) if lineup else None

    def of(self, live: LiveSession) -> Lineup:
        """Return a session's lineup, which lasts for as long as its guest does."""
        if (lineup := self._by_session.get(live.record.id)) is None:
            lineup = self._by_session[live.record.id] = Lineup(live, self._events, self._background)
            live.stop_services = lineup.stop
            live.closed.add_done_callback(lambda _: self._drop(live.record.id))
        return lineup

    def start(self, live: LiveSession, services: Sequence[Service]) -> None:
        """Run a session's services in the background, taking over any that it has started."""
        lineup = self.of(live)
        runners = [lineup.put(service) for service in services]
        for runner in runners:
            runs = self._history.runs(live.record.sandbox_id, runner.service.name)
            if runs and runs[-1].session_id == live.record.id:
                runner.run = live.running_command(runs[-1].id) or self._history.reopen(runs[-1])
        self._background.start(lineup.begin_in_order(runners))

    def _drop(self, session_id: str) -> None:
        for runner in self._by_session.pop(session_id).runners.values():
            runner.abandon()


async def _take_turn(runner: Runner) -> None:
    """Wait until a service has started and, if it has a port, listens or has failed."""

    def is_done() -> bool:
        return runner.status != "starting" or bool(runner.run and not runner.service.port)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(TURN_S):
            await runner.until(is_done)
