"""Timing several contenders in turn, so that whatever else the machine does hits them alike."""

import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from benchmarks.rows import Row as Row

Trial = Callable[["Stopwatch"], object]
"""Does the work once. Only what it does inside `with stopwatch():` counts."""

_LONGEST_WAIT_S = 30


class Stopwatch:
    seconds = 0.0

    def __call__(self) -> AbstractContextManager[None]:
        return self._timing()

    @contextmanager
    def _timing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


def process(argv: Sequence[str]) -> Trial:
    """The trial that runs a program to its end."""

    def trial(stopwatch: Stopwatch) -> None:
        with stopwatch():
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    return trial


def briefly() -> None:
    """The kernel tears namespaces down in the background, which would bill the next in line."""
    time.sleep(0.05)


def until_idle() -> None:
    """Also outlasts the refilling of a warm pool, so that no peer pays for it."""

    def busy_ticks() -> int:
        user, nice, system = Path("/proc/stat").read_text().split()[1:4]
        return int(user) + int(nice) + int(system)

    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        before = busy_ticks()
        time.sleep(0.15)
        if busy_ticks() - before <= 2:
            return


def compare(
    work: str,
    trials: Mapping[str, Trial],
    *,
    peer: str,
    rounds: int,
    targets: Mapping[str, float] | None = None,
    pause: Callable[[], None] = briefly,
) -> list[Row]:
    """`targets` has the most that some contenders' ratios should be."""
    if unknown := {peer, *(targets or ())} - set(trials):
        raise ValueError(f"{work} has no contender {', '.join(unknown)}.")
    progress(f"  {work}")
    return summarise(work, sample(trials, rounds, pause), peer=peer, targets=targets)


def sample(
    trials: Mapping[str, Trial], rounds: int, pause: Callable[[], None]
) -> dict[str, list[float]]:
    """Each contender's times in milliseconds, taken in shuffled turns after a warm-up."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    order, shuffler = list(trials), random.Random(0)
    warm_up = rounds // 10
    for _ in range(warm_up + rounds):
        shuffler.shuffle(order)
        for name in order:
            pause()
            trials[name](stopwatch := Stopwatch())
            samples[name].append(stopwatch.seconds * 1000)
    return {name: times[warm_up:] for name, times in samples.items()}


def summarise(
    work: str,
    milliseconds: Mapping[str, Sequence[float]],
    *,
    peer: str,
    targets: Mapping[str, float] | None = None,
) -> list[Row]:
    """For times that were not taken by `compare`."""
    rows, usual = [], statistics.median(milliseconds[peer])
    for name, times in milliseconds.items():
        median, p95 = statistics.median(times), sorted(times)[len(times) * 95 // 100]
        target = (targets or {}).get(name)
        rows.append(Row(work, name, median, p95, median / usual, peer, len(times), target=target))
    return rows


def progress(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
