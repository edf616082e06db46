"""Pausing and resuming beside CRIU's own share of that, and a fork beside a cold start."""

import re
import time
from collections.abc import Iterator

from benchmarks.installation import Installation
from benchmarks.rows import AnyRow
from benchmarks.timing import Stopwatch, compare, summarise, until_idle
from pinfold import Engines, Sandbox

_HOLDER = """
import os, time
held = os.urandom(256 << 20)
print(flush=True)
time.sleep(1e6)
"""
_SERVER = """
import http.server, os, time
held = os.urandom(256 << 20)
time.sleep(5)
http.server.test(http.server.SimpleHTTPRequestHandler, port=8000, bind="127.0.0.1")
"""
"""It takes five seconds to warm up."""
_REQUEST = ["curl", "-fsS", "--noproxy", "*", "127.0.0.1:8000"]
_CRIU = "CRIU alone, on a dump in memory"


def measure(pinfold: Installation, rounds: int) -> Iterator[AnyRow]:
    Engines.prepare_pausing(client=pinfold.client())
    yield from _pause_and_resume(pinfold, max(rounds // 3, 1))
    yield from _first_request(pinfold, max(rounds // 6, 1))


def _pause_and_resume(pinfold: Installation, rounds: int) -> Iterator[AnyRow]:
    """The peer is the time that criu worked within the same call, which the server logs."""
    times: dict[str, list[float]] = {"dump": [], "restore": []}
    with Sandbox.create(pausable=True, timeout="1h", client=pinfold.client()) as box:
        next(box.start(["python3", "-c", _HOLDER]).output())
        for _ in range(rounds):
            for verb, call in (("dump", box.pause), ("restore", box.resume)):
                until_idle()
                began = time.perf_counter()
                call()
                times[verb].append((time.perf_counter() - began) * 1000)
    log = (pinfold.home / "logs/server.log").read_text()
    for verb, work in (("dump", "Pause"), ("restore", "Resume")):
        alone = [float(each) for each in re.findall(rf"criu {verb} took (\d+) ms", log)[-rounds:]]
        both = {"Pinfold": times[verb], _CRIU: alone}
        yield from summarise(f"{work} with 256 MB", both, peer=_CRIU, targets={"Pinfold": 1.5})


def _first_request(pinfold: Installation, rounds: int) -> Iterator[AnyRow]:
    def started(*, pausable: bool) -> Sandbox:
        box = Sandbox.create(pausable=pausable, timeout="1h", client=pinfold.client())
        box.services.add("web", ["python3", "-c", _SERVER], port=8000)
        return box

    def cold(stopwatch: Stopwatch) -> None:
        with stopwatch():
            (box := started(pausable=False)).run(_REQUEST, check=True)
        box.delete()

    def fork_of(source: Sandbox, stopwatch: Stopwatch) -> None:
        with stopwatch():
            (box := source.fork(with_memory=True)).run(_REQUEST, check=True)
        box.delete()

    with started(pausable=True) as running, started(pausable=True) as paused:
        paused.pause()
        forks = {
            "a fork of a running one": lambda stopwatch: fork_of(running, stopwatch),
            "a fork of a paused one": lambda stopwatch: fork_of(paused, stopwatch),
        }
        yield from compare(
            "The first request to a server with 256 MB",
            {**forks, "a cold start": cold},
            peer="a cold start",
            rounds=rounds,
            targets=dict.fromkeys(forks, 0.33),
            pause=until_idle,
        )
