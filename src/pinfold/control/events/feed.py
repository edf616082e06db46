"""The latest events are kept in memory, for the clients that follow them.

A follower is only a position in one shared list, so a slow one costs nothing and blocks nobody.
If its next event has been discarded, it gets `events.dropped`.
"""

import asyncio
import bisect
import contextlib
import time
from collections import Counter, deque
from dataclasses import dataclass

from pinfold.control.events.notices import Audience, EventType, Notice
from pinfold.control.events.tracing import current_trace
from pinfold.model.errors import CapacityError
from pinfold.model.tokens import Caller
from pinfold.model.units import now_ms

MAX_EVENTS = 10_000
MAX_FOLLOWERS = 1024
MAX_PROJECT_FOLLOWERS = 128
"""The most followers per project. Operators have a separate allowance of the same size."""
MAX_SANDBOX_FOLLOWERS = 16
_BATCH = 100
_DROPPED = "Some events may be missing here: they were too old, or the server restarted."


@dataclass(frozen=True, slots=True)
class Event:
    """An event is a notice that has been published, with its place in the order."""

    serial: int
    """The event's place, as a rising time in microseconds. A count would show others' activity."""
    time: int
    notice: Notice
    request_id: str | None = None


@dataclass(eq=False, slots=True)
class Follower:
    """A follower is one client's place in the list of events."""

    caller: Caller
    place: int
    """The serial of the last event that the client has had, or has no right to."""
    behind: asyncio.Event

    async def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether there is more to take."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.behind.wait()
        return self.behind.is_set()


class Events:
    """Publishes events, counts them, and gives each follower those that it may see."""

    def __init__(self, most: int = MAX_EVENTS) -> None:
        self.latest = self._issued = self._horizon = time.time_ns() // 1000
        """The latest event's serial, the last one issued, and the one after which all are kept."""
        self.counts = Counter[EventType]()
        self.stop_reasons = Counter[str]()
        self.followers: set[Follower] = set()
        self._kept: deque[Event] = deque(maxlen=most)

    def publish(self, *notices: Notice) -> None:
        """Publish notices of what is already in the catalog. Call it on the event loop."""
        trace, now = current_trace(), now_ms()
        for notice in notices:
            self.latest = self._next_serial()
            if len(self._kept) == self._kept.maxlen:
                self._horizon = self._kept[0].serial
            request_id = trace.request_id if trace else None
            self._kept.append(Event(self.latest, now, notice, request_id))
            self.counts[notice.type] += 1
            if notice.reason:
                self.stop_reasons[notice.reason.code] += 1
            if trace:
                trace.caused.setdefault(notice.type, notice)
            for follower in self.followers:
                if notice.audience.includes(follower.caller):
                    follower.behind.set()
                elif not follower.behind.is_set():
                    follower.place = self.latest

    def follow(self, caller: Caller, after: int | None) -> Follower:
        """Add a follower until `leave`. `after=0` replays all kept events, and None skips them."""
        self._require_room(caller)
        # The latest event's serial would tell when another project last acted.
        present = self._next_serial()
        follower = Follower(caller, present, asyncio.Event())
        if after is not None:
            # A serial from the future is another server's, or from before the clock went back.
            follower.place = 0 if after > present else after or self._horizon
            follower.behind.set()
        self.followers.add(follower)
        return follower

    def leave(self, follower: Follower) -> None:
        self.followers.discard(follower)

    def take(self, follower: Follower) -> list[Event]:
        """Return a follower's next few events. An empty list means that it has had them all."""
        caller, found = follower.caller, []
        if follower.place < self._horizon:
            follower.place = self._horizon
            gap = Notice("events.dropped", Audience(), caller.project, _DROPPED)
            found.append(Event(self._horizon, now_ms(), gap))
        start = bisect.bisect_right(self._kept, follower.place, key=lambda event: event.serial)
        for index in range(start, len(self._kept)):
            event = self._kept[index]
            follower.place = event.serial
            if event.notice.audience.includes(caller):
                found.append(event)
                if len(found) >= _BATCH:
                    return found
        follower.behind.clear()
        return found

    def _next_serial(self) -> int:
        self._issued = max(self._issued + 1, time.time_ns() // 1000)
        return self._issued

    def _require_room(self, caller: Caller) -> None:
        peers = [f.caller for f in self.followers if f.caller.operator == caller.operator]
        near = [each for each in peers if caller.operator or each.project == caller.project]
        nearest = [each for each in near if caller.sandbox and each.sandbox == caller.sandbox]
        group = "Operators have" if caller.operator else "The project has"
        for held, most, holder in (
            (nearest, MAX_SANDBOX_FOLLOWERS, "This sandbox's tokens have"),
            (near, MAX_PROJECT_FOLLOWERS, group),
            (peers, MAX_FOLLOWERS, "The server has"),
        ):
            if len(held) >= most:
                raise CapacityError(f"{holder} {most:,} streams of events open. Close some.")
