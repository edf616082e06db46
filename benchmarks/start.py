"""Time to a first command and to a later one, beside runc and bubblewrap on the same files."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.installation import SANDBOXES, Installation, installation
from benchmarks.runc import Runc, runc_on
from benchmarks.timing import (
    Row,
    Stopwatch,
    compare,
    process,
    progress,
    sample,
    summarise,
    until_idle,
)

AT_ONCE = 100


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    with runc_on(pinfold.default_rootfs()) as runc, installation("[pool]\nmost = 0") as cold:
        yield from _first_command(pinfold, cold, runc, rounds)
        yield from _later_command(pinfold, runc, rounds)
        yield from _many_at_once(pinfold, cold, runc, max(rounds // 12, 1))


def _first_command(warm: Installation, cold: Installation, runc: Runc, rounds: int) -> list[Row]:
    def create(pinfold: Installation, stopwatch: Stopwatch) -> None:
        with stopwatch():
            created = _ask_version(pinfold, pinfold.create())
        pinfold.delete(created)

    def start_from(
        verb: str, parent: str, stopwatch: Stopwatch, *, later_stops: int | None = None
    ) -> None:
        """With `later_stops`, the parent has a new snapshot, and so many others stop after it."""
        if later_stops is not None:
            for name in (parent, *others[:later_stops]):
                warm.on_session(warm.call("GET", f"{SANDBOXES}/{name}?resume=true"), "stop")
            until_idle()
        request = ("POST", "/fork") if verb == "fork" else ("GET", "?resume=true")
        with stopwatch():
            started = _ask_version(warm, warm.call(request[0], f"{SANDBOXES}/{parent}{request[1]}"))
        if verb == "fork":
            warm.delete(started)
        else:
            warm.on_session(started, "stop")

    others = ["second", "third"]
    for name in ("stopped", "template", *others):
        warm.on_session(warm.create(name=name, keepLastSnapshots={"count": 1}), "stop")
    rootfs = warm.default_rootfs()
    bubblewrap = ["bwrap", "--unshare-all", "--ro-bind", str(rootfs), "/", "--proc", "/proc"]
    bubblewrap += ["--dev", "/dev", "--setenv", "PATH", "/usr/local/bin:/usr/bin", "node", "-v"]
    beside_bubblewrap = {
        "warm": partial(create, warm),
        "resume": partial(start_from, "resume", "stopped", later_stops=0),
        "fork": partial(start_from, "fork", "stopped", later_stops=0),
        "fork, one of many": partial(start_from, "fork", "template"),
        # The pool has copies of the snapshots of only the last two stops.
        "resume, no copy ready": partial(start_from, "resume", "stopped", later_stops=2),
        "fork, no copy ready": partial(start_from, "fork", "stopped", later_stops=2),
        "bubblewrap": process(bubblewrap),
        "bare": process(_bare(rootfs)),
    }
    beside_runc = {"pool empty": partial(create, cold), "runc run": process(runc.run("node", "-v"))}
    progress(f"  {(work := 'create until `node -v` returns')}")
    times = sample(beside_bubblewrap | beside_runc, rounds, until_idle)
    from_files = (name for name in beside_bubblewrap if name.startswith(("resume", "fork")))
    targets = {"warm": 1.1, **dict.fromkeys(from_files, 1.3), "pool empty": 0.8}
    return [
        row
        for peer, names in (("bubblewrap", beside_bubblewrap), ("runc run", beside_runc))
        for row in summarise(work, {n: times[n] for n in names}, peer=peer, targets=targets)
    ]


def _many_at_once(warm: Installation, cold: Installation, runc: Runc, rounds: int) -> list[Row]:
    def create(pinfold: Installation, stopwatch: Stopwatch) -> None:
        def first_command(client: Installation) -> Any:
            return _ask_version(client, client.create())

        clients = [Installation(pinfold.home) for _ in range(AT_ONCE)]
        for created in _at_once([partial(first_command, each) for each in clients], stopwatch):
            pinfold.delete(created)

    def run(command: Callable[[], list[str]], stopwatch: Stopwatch) -> None:
        runs = [process(command()) for _ in range(AT_ONCE)]
        _at_once([partial(each, Stopwatch()) for each in runs], stopwatch)

    # The pool sizes itself to demand, so it is warm from the second burst on.
    create(warm, Stopwatch())
    trials = {
        "warm": partial(create, warm),
        "pool empty": partial(create, cold),
        "runc run": partial(run, partial(runc.run, "node", "-v")),
        "bare": partial(run, partial(_bare, warm.default_rootfs())),
    }
    targets = {"warm": 0.35, "pool empty": 0.8}
    work = f"{AT_ONCE} at once, until the last returns"
    return compare(work, trials, peer="runc run", rounds=rounds, targets=targets, pause=until_idle)


def _at_once(calls: list[Callable[[], Any]], stopwatch: Stopwatch) -> list[Any]:
    go = threading.Event()
    with ThreadPoolExecutor(len(calls)) as threads:
        waiting = [threads.submit(lambda call: go.wait() and call(), call) for call in calls]
        with stopwatch():
            go.set()
            return [each.result() for each in waiting]


def _bare(rootfs: Path) -> list[str]:
    return [str(rootfs / "opt/conda-forge/bin/node"), "-v"]


def _ask_version(pinfold: Installation, started: Any) -> Any:
    assert pinfold.run(started, "node", "-v").startswith("v24.")
    return started


def _later_command(pinfold: Installation, runc: Runc, rounds: int) -> list[Row]:
    def run(stopwatch: Stopwatch) -> None:
        with stopwatch():
            pinfold.run(created, "true")

    created = pinfold.create(timeout=3_600_000)
    with runc.idle_container() as runc_exec:
        trials = {"pinfold": run, "runc exec": process([*runc_exec, "true"])}
        rows = compare(
            "exec of `true`", trials, peer="runc exec", rounds=rounds, targets={"pinfold": 0.08}
        )
    pinfold.delete(created)
    return rows
