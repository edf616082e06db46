"""Timing several contenders in turn, so that whatever else the machine does hits them alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

Trial = Callable[["Stopwatch"], object]
"""Does the work once. Only what it does inside `with stopwatch():` counts."""


class Stopwatch:
    seconds = 0.0

    def __call__(self) -> AbstractContextManager[None]:
        return self._timing()

    @contextmanager
    def _timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


@dataclass(frozen=True)
class Row:
    work: str
    contender: str
    median_ms: float
    p95_ms: float
    ratio: float
    """Of its median to the peer's."""
    peer: str
    rounds: int


def compare(work: str, trials: Mapping[str, Trial], *, peer: str, rounds: int) -> list[Row]:
    samples: dict[str, list[float]] = {name: [] for name in trials}
    order, shuffler = list(trials), random.Random(0)
    warm_up = rounds // 10
    for _ in range(warm_up + rounds):
        shuffler.shuffle(order)
        for name in order:
            # The kernel tears namespaces down in the background, which would bill the next in line.
            time.sleep(0.05)
            trials[name](stopwatch := Stopwatch())
            samples[name].append(stopwatch.seconds * 1000)
    kept = {name: sorted(times[warm_up:]) for name, times in samples.items()}
    medians = {name: statistics.median(times) for name, times in kept.items()}
    return [
        Row(work, name, medians[name], times[len(times) * 95 // 100], ratio, peer, rounds)
        for name, times in kept.items()
        for ratio in [medians[name] / medians[peer]]
    ]
