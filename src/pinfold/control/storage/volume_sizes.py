"""This module tracks the sizes of the volumes that sessions write, while measuring them seldom.

A volume cannot change by more than the disk's free space has. So it is remeasured soon only if
the change could have crossed its mark, the size that triggers a warning. Otherwise it is
remeasured occasionally, since changes in other volumes may have cancelled out its own.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from pinfold.host.storage.contract import Storage
from pinfold.model.errors import PinfoldError

INTERVAL_S = 1
_IDLE_S = 60
_REST = 19
"""The ratio of rest to measuring, so that measuring takes a twentieth of the time."""


@dataclass(slots=True)
class _Gauge:
    """A gauge is one volume's last measurement, with the size at which it would need a warning."""

    mark: int
    size: int | None = None
    churn: int = 0
    measured_at: float = -math.inf
    shown: bool = False


class VolumeSizes:
    """Measures the watched volumes in the background, and gives their last known sizes."""

    def __init__(self, volumes: Storage) -> None:
        self._volumes = volumes
        self._gauges: dict[str, _Gauge] = {}
        self._churn = 0
        """The sum of all changes in the disk's free space, up or down."""
        self._free = volumes.room().free_bytes

    def watch(self, marks: Mapping[str, int], free_bytes: int) -> None:
        """Watch these volumes and no others. Each has a mark, the size that warnings depend on."""
        self._churn += abs(free_bytes - self._free)
        self._free = free_bytes
        self._gauges = {key: self._gauges.get(key) or _Gauge(0) for key in marks}
        for key, gauge in self._gauges.items():
            gauge.mark = marks[key]

    def size(self, volume: str) -> int | None:
        gauge = self._gauges.get(volume)
        return gauge.size if gauge else None

    def shown_size(self, volume: str) -> int | None:
        """Return a volume's last known size for display, and schedule a new measurement."""
        if gauge := self._gauges.get(volume):
            gauge.shown = True
        return self.size(volume)

    async def measure_due(self) -> None:
        """Measure the volumes that are due, and rest if that took more than its share of time."""
        owed = 0.0
        for volume in self._due():
            owed += _REST * await self._measure(volume)
            if owed >= INTERVAL_S:
                break  # Others may have become more pressing.
        await asyncio.sleep(max(0, owed - INTERVAL_S))

    def _due(self) -> list[str]:
        """List the volumes to measure: first those that may be past their marks, or waited long."""
        now, due = time.monotonic(), []
        for volume, gauge in self._gauges.items():
            moved, waited = self._churn - gauge.churn, now - gauge.measured_at
            may_have_crossed = gauge.size is None or moved >= abs(gauge.mark - gauge.size)
            if may_have_crossed or gauge.shown or waited >= _IDLE_S:
                due.append((waited + 10 * _IDLE_S * may_have_crossed, volume))
        return [volume for _, volume in sorted(due, reverse=True)]

    async def _measure(self, volume: str) -> float:
        """Measure one volume, and return the seconds that it took."""
        began = time.monotonic()
        if gauge := self._gauges.get(volume):
            gauge.churn, gauge.measured_at, gauge.shown = self._churn, began, False
            with contextlib.suppress(OSError, PinfoldError):  # Its writer has just ended.
                gauge.size = await self._volumes.size(volume)
        return time.monotonic() - began
