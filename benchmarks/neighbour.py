"""Exec in one sandbox while another abuses everything that it has."""

import http.client
import json
import multiprocessing
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from benchmarks.installation import SANDBOXES, Installation
from benchmarks.timing import Row, Stopwatch, progress, summarise
from pinfold.model.home import find_server, token_path
from pinfold.model.units import MIB

WORK = "exec of `true` beside a neighbour"
TARGET = 5
_TURNS = 3
_RAMP_UP_S = 1.5
_RESOURCES = {"memory": 512, "processes": 512, "diskBytes": 256 * MIB}
# Each goes a little past the neighbour's limit, and so would harm nothing without it.
HOGS = {
    "cpu": "for i in $(seq $((2 * $(nproc)))); do while :; do :; done & done; wait",
    "memory": "fallocate -l 250M /dev/shm/fill; exec dd if=/dev/zero of=/dev/null bs=350M count=1",
    "disk": "rm -f fill; dd if=/dev/zero of=fill bs=1M count=300 || { sync fill; exit 28; }",
    "forks": "for i in $(seq 600); do sleep 10 & done; wait",
    "flood": "exec yes 'a line of output that is about as long as one in the log of a build'",
}
_AT_LIMIT = {
    "memory": b'"out_of_memory"',
    "disk": b'"exitCode":28',
    "forks": b'"process_limit"',
}
"""In the last record of a hog that has reached its limit. Timing starts once all have."""
_NEIGHBOURS = {
    "all hogs, flood read": (HOGS, True),
    "all hogs, flood unread": (HOGS, False),
    # The other hogs starve a flood, so this is harder on the server.
    "four floods, read": ({f"flood {number}": HOGS["flood"] for number in range(4)}, True),
}
_PATIENCE_S = 60


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    progress(f"  {WORK}")
    victim = pinfold.create(timeout=3_600_000)
    times: dict[str, list[float]] = defaultdict(list)
    count = -(-rounds // _TURNS)
    for _ in range(_TURNS):
        for name, (hogs, read) in _NEIGHBOURS.items():
            time.sleep(_RAMP_UP_S)  # For the last neighbour's remains to go.
            times["quiet"] += execs(pinfold, victim, -(-count // len(_NEIGHBOURS)))
            with neighbour(pinfold, hogs, read=read):
                times[name] += execs(pinfold, victim, count)
    pinfold.delete(victim)
    targets = {name: TARGET for name in times if name != "quiet"}
    return summarise(WORK, times, peer="quiet", targets=targets)


def execs(pinfold: Installation, victim: Any, count: int) -> list[float]:
    times = []
    for _ in range(count):
        time.sleep(0.05)
        with (stopwatch := Stopwatch())():
            pinfold.run(victim, "true")
        times.append(stopwatch.seconds * 1000)
    return times


@contextmanager
def neighbour(pinfold: Installation, hogs: Mapping[str, str], *, read: bool) -> Iterator[None]:
    created = pinfold.create(resources=_RESOURCES, persistent=False)
    # A process of its own, so that reading the flood does not hold this one's interpreter.
    context = multiprocessing.get_context("fork")
    failed = context.Event()
    at_limit = {name: context.Event() for name in hogs.keys() & _AT_LIMIT.keys()}
    arguments = (pinfold.home, created["session"]["id"], hogs, read, at_limit, failed)
    client = context.Process(target=_keep_hogging, args=arguments, daemon=True)
    client.start()
    try:
        time.sleep(_RAMP_UP_S)
        for name, reached in at_limit.items():
            if not reached.wait(_PATIENCE_S):
                raise RuntimeError(f"The neighbour's {name} hog did not reach its limit.")
        yield
        if failed.is_set():
            raise RuntimeError("The neighbour stopped hogging before the measurement ended.")
    finally:
        client.kill()
        client.join()
        pinfold.delete(created)


def _keep_hogging(
    home: Path,
    session: str,
    hogs: Mapping[str, str],
    read: bool,
    at_limit: Mapping[str, Event],
    failed: Event,
) -> None:
    """Starts each hog again whenever a limit kills it."""
    server = find_server(home)
    assert server
    token = token_path(home, 0).read_text().strip()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def repeat(name: str, script: str) -> None:
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
        body = {"command": "bash", "args": ["-c", script], "timeout": 2 * _PATIENCE_S * 1000}
        request = json.dumps({**body, "wait": True, "logs": read})
        try:
            while True:
                connection.request("POST", f"{SANDBOXES}/sessions/{session}/cmd", request, headers)
                response = connection.getresponse()
                end = b""
                while block := response.read(MIB):
                    end = end[-4096:] + block[-4096:]
                if name in at_limit and _AT_LIMIT[name] in end:
                    at_limit[name].set()
                if response.status not in (200, 429):  # 429: it has no process to spare.
                    raise RuntimeError(f"a hog was refused with {response.status}")
        finally:
            failed.set()

    threads = [threading.Thread(target=repeat, args=each) for each in hogs.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
