"""This module samples running sessions' use of processors and memory, and keeps ten minutes."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.control.sessions.live import LiveSession
from pinfold.host.engines.contract import Instance
from pinfold.model.records import Session
from pinfold.model.units import SECOND_MS, now_ms

log = logging.getLogger(__name__)

INTERVAL_MS = 3 * SECOND_MS
MAX_SAMPLES = 200


class Sample(NamedTuple):
    """A sample is a session's use of processors and memory at one time."""

    time: int
    cpus: float
    """The number of processors that the session kept busy since the sample before."""
    memory_bytes: int


@dataclass(slots=True)
class _Series:
    """A series is one session's samples, with the last reading that the next is compared to."""

    read_at: float
    cpu_ms: int
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=MAX_SAMPLES))


class Activity:
    """Keeps the recent samples of every running session, for the dashboard's graphs."""

    def __init__(self, live: Mapping[str, LiveSession], instances: Mapping[str, Instance]) -> None:
        self._instances = instances
        self._live = live
        self._series: dict[str, _Series] = {}

    def of(self, project: str) -> list[Session]:
        return [each.record for each in self._live.values() if each.record.project == project]

    def samples(self, session_id: str) -> list[Sample]:
        """List a session's samples, oldest first."""
        series = self._series.get(session_id)
        return [*series.samples] if series else []

    async def sample_usage(self) -> None:
        self._series = {key: each for key, each in self._series.items() if key in self._live}
        failure = None
        for session_id in [*self._live]:
            try:
                self._sample(session_id)
            except OSError as error:
                failure = error
            await asyncio.sleep(0)  # A thousand of these must not hold up a request.
        if failure:
            log.warning("the activity of a session could not be sampled: %s", failure)

    def _sample(self, session_id: str) -> None:
        if (instance := self._instances.get(session_id)) is None:
            return
        now, cpu_ms = time.monotonic(), instance.cpu_ms()
        if series := self._series.get(session_id):
            cpus = max(0, cpu_ms - series.cpu_ms) / ((now - series.read_at) * SECOND_MS)
            series.samples.append(Sample(now_ms(), round(cpus, 3), instance.memory_bytes()))
            series.read_at, series.cpu_ms = now, cpu_ms
        else:
            self._series[session_id] = _Series(now, cpu_ms)
