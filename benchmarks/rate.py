"""How many sandboxes a second can be made, used and deleted for a minute on end, beside runc.

The event loop's share of each cycle is measured too, since it is what caps a large machine.
"""

import dataclasses
import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.rows import RateRow, Row
from benchmarks.runc import runc_on
from benchmarks.timing import Stopwatch, briefly, process, progress, sample, summarise, until_idle

CLIENTS = 8
SLICES = 6
"""The minute's rate is the median of this many parts of it."""


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    seconds = min(2 * rounds, 60)
    clients = [Installation(pinfold.home) for _ in range(CLIENTS)]

    def cycle(client: int) -> None:
        created = clients[client].create()
        clients[client].run(created, "true")
        clients[client].delete(created)

    progress(f"  {(work := f'create, `true` and delete, from {CLIENTS} clients')}")
    with runc_on(pinfold.default_rootfs()) as runc:
        alone = sample({"runc run": process(runc.run("true"))}, rounds, briefly)
        until_idle()
        theirs, _ = _sustain(lambda _: process(runc.run("true"))(Stopwatch()), seconds)
    until_idle()
    before = _loop_ms(pinfold)
    ours, cycles = _sustain(cycle, seconds)
    # What is deleted after an answer counts too.
    time.sleep(1)
    loop_ms = (_loop_ms(pinfold) - before) / cycles

    times = {"pinfold": ours, "runc run": theirs}
    rates = summarise(work, times, peer="runc run", targets={"pinfold": 1})
    loop = {"pinfold": [loop_ms], **alone}
    return [
        *(
            RateRow(**dataclasses.asdict(r), per_second=1000 / r.median_ms, unit="cycles")
            for r in rates
        ),
        *summarise(
            "event loop's time for a cycle", loop, peer="runc run", targets={"pinfold": 0.15}
        ),
    ]


def _sustain(cycle: Callable[[int], object], seconds: int) -> tuple[list[float], int]:
    """The milliseconds from one cycle's end to the next in each slice, and the count of cycles."""
    start = time.monotonic()

    def repeat(client: int) -> list[float]:
        ends = []
        while time.monotonic() < start + seconds:
            cycle(client)
            ends.append(time.monotonic())
        return ends

    with ThreadPoolExecutor(CLIENTS) as threads:
        ends = [start, *sorted(itertools.chain(*threads.map(repeat, range(CLIENTS))))]
    step = max(len(ends) // SLICES - 1, 1)
    gaps = [(end - begin) * 1000 / step for begin, end in itertools.pairwise(ends[::step])]
    return gaps, len(ends) - 1


def _loop_ms(pinfold: Installation) -> float:
    """The processor time of the server's main thread."""
    return (
        int(Path(f"/proc/{pinfold.pid}/task/{pinfold.pid}/schedstat").read_text().split()[0]) / 1e6
    )
