"""This module protects sessions and stored files from a wall clock that jumps.

Times are stored by the wall clock, which a bad time server, a flat battery or a typing mistake can
move by years. So time that the server did not see pass, whether the clock jumped or the server was
down, counts towards no expiry for up to three days. Meanwhile warnings go out, and whoever set
the clock wrongly can set it right.
"""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pinfold.control.catalog import Catalog, Tables
from pinfold.control.catalog.search import with_files
from pinfold.control.sessions.live import LiveSession
from pinfold.model.io.durable import write_durably
from pinfold.model.sequence import next_in_sequence
from pinfold.model.units import DAY_MS, MINUTE_MS, SECOND_MS, format_duration, now_ms

log = logging.getLogger(__name__)

LONGEST_DOUBT_MS = 3 * DAY_MS
_LEAST_GAP_MS = 15 * MINUTE_MS
"""The shortest gap that counts. It exceeds a restart, and the error of up to `_SAVE_EVERY_MS`."""
_SAVE_EVERY_MS = 10 * MINUTE_MS
_LEAST_STEP_MS = 2 * SECOND_MS
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Gap(BaseModel):
    """A gap is a stretch of the wall clock that the server did not see pass."""

    size_ms: int
    ended_at: int
    doubted_for_ms: int
    """How much longer the server must run before the gap counts towards anything's age."""


class _State(BaseModel):
    """The state is what `clock.json` keeps about the clock from one server to the next."""

    format: int = 1
    seen_at: int
    boot_id: str = ""
    booted_at: int = 0
    """The machine's boot time by the wall clock, which changes only if that clock is stepped."""
    gaps: list[_Gap] = []


class Clock:
    """Notices steps and gaps in the wall clock, and says how old a stored time surely is."""

    def __init__(self, path: Path, catalog: Catalog, live: Mapping[str, LiveSession]) -> None:
        self._path = path
        self._catalog = catalog
        self._live = live
        self._lock = asyncio.Lock()
        self._followed_at = next_in_sequence()
        self.stepped: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """A future that is resolved, and replaced, whenever deadlines have been moved."""
        try:
            self._state = _State.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            # A restored home has no such file. Its latest session shows when a server last ran.
            latest = catalog.read.sessions.highest("sequence")
            self._state = _State(seen_at=latest // 1000 if latest else now_ms())
        if self._state.boot_id != (boot_id := _BOOT_ID.read_text().strip()):
            self._state.boot_id, self._state.booted_at = boot_id, _booted_at()
        self._running_ms = _running_ms()
        self._unsaved_ms = _SAVE_EVERY_MS

    async def follow(self) -> None:
        """Check the wall clock and, if it was stepped, shift running sessions' times to match.

        Each session keeps its remaining time. A jump ahead would otherwise stop them all.
        """
        async with self._lock:
            earlier, self._followed_at = self._followed_at, next_in_sequence()
            if not (step_ms := self._observe()):
                return

            def shift(tables: Tables) -> dict[str, int]:
                moved = {}
                for session in with_files(tables.sessions):
                    is_by_new_clock = abs(session.created_at - now_ms()) < abs(step_ms) / 2
                    if session.sequence < earlier or not is_by_new_clock:
                        moved[session.id] = session.created_at + step_ms
                        tables.sessions.update(session.id, created_at=moved[session.id])
                return moved

            for session_id, created_at in (await self._catalog.write(shift)).items():
                if (live := self._live.get(session_id)) and not live.record.ending:
                    live.record = dataclasses.replace(live.record, created_at=created_at)
            self.stepped.set_result(None)
            self.stepped = asyncio.get_running_loop().create_future()

    def _observe(self) -> int:
        """Record and save any gap in the clock, and return its step since the last call."""
        state, now, running_ms = self._state, now_ms(), _running_ms()
        ran_ms, self._running_ms = running_ms - self._running_ms, running_ms
        for gap in state.gaps:
            gap.doubted_for_ms -= ran_ms
        state.gaps = [gap for gap in state.gaps if gap.doubted_for_ms > 0]
        last_seen_at, state.seen_at = state.seen_at, now
        unseen_ms = now - last_seen_at - ran_ms
        if has_gap := unseen_ms > _LEAST_GAP_MS:
            doubt_ms = min(unseen_ms, LONGEST_DOUBT_MS)
            ended_at = last_seen_at + unseen_ms
            state.gaps.append(_Gap(size_ms=unseen_ms, ended_at=ended_at, doubted_for_ms=doubt_ms))
            log.info(
                "the clock is %s ahead of when it was last seen; that ages nothing for %s",
                format_duration(unseen_ms),
                format_duration(doubt_ms),
            )
        step_ms = _booted_at() - state.booted_at
        # It is read twice, since this process may have been held up between reading the two clocks.
        step_ms = min(step_ms, _booted_at() - state.booted_at, key=abs)
        step_ms = step_ms if abs(step_ms) >= _LEAST_STEP_MS else 0
        state.booted_at += step_ms
        self._unsaved_ms += ran_ms
        if step_ms or has_gap or self._unsaved_ms >= _SAVE_EVERY_MS:
            self._unsaved_ms = 0
            with contextlib.suppress(OSError):  # If unsaved, the next server sees a longer gap.
                write_durably(self._path, state.model_dump_json().encode())
        return step_ms

    def age_ms(self, stamp: int) -> int:
        """Return how long ago a stored time is known to be, as of the last `follow`."""
        doubted_ms = sum(gap.size_ms for gap in self._state.gaps if stamp < gap.ended_at)
        return self._state.seen_at - stamp - doubted_ms

    def surely_before(self, age_ms: int) -> int:
        """Return a time such that every stored time up to it is at least `age_ms` old."""
        return self._state.seen_at - age_ms - sum(gap.size_ms for gap in self._state.gaps)


def _running_ms() -> int:
    """Read a clock that stands still while the machine is suspended."""
    return time.monotonic_ns() // 1_000_000


def _booted_at() -> int:
    return now_ms() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000
