"""Time to a first command and to a later one, beside runc and bubblewrap on the same files."""

import json
import secrets
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.installation import SANDBOXES, Installation, installation
from benchmarks.timing import Row, Stopwatch, Trial, compare, until_idle

AT_ONCE = 100


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-peer-") as directory,
        installation("[pool]\nmost = 0") as cold,
    ):
        scratch = Path(directory)
        bundle = _bundle(scratch / "run", pinfold.default_rootfs(), ["node", "-v"])

        def runc_run() -> list[str]:
            return [*_runc(scratch), "run", "--bundle", str(bundle), _name()]

        return [
            *_first_command(pinfold, cold, runc_run(), rounds),
            *_later_command(pinfold, scratch, rounds),
            *_many_at_once(pinfold, cold, runc_run, max(rounds // 20, 1)),
        ]


def _first_command(
    warm: Installation, cold: Installation, runc_run: list[str], rounds: int
) -> list[Row]:
    def create(pinfold: Installation, stopwatch: Stopwatch) -> None:
        with stopwatch():
            created = _ask_version(pinfold, pinfold.create())
        pinfold.delete(created)

    def resume(stopwatch: Stopwatch) -> None:
        with stopwatch():
            resumed = _ask_version(warm, warm.call("GET", f"{SANDBOXES}/stopped?resume=true"))
        warm.on_session(resumed, "stop")

    def fork(stopwatch: Stopwatch) -> None:
        with stopwatch():
            forked = _ask_version(warm, warm.call("POST", f"{SANDBOXES}/stopped/fork"))
        warm.delete(forked)

    warm.on_session(warm.create(name="stopped", keepLastSnapshots={"count": 1}), "stop")
    rootfs = warm.default_rootfs()
    bubblewrap = ["bwrap", "--unshare-all", "--ro-bind", str(rootfs), "/", "--proc", "/proc"]
    bubblewrap += ["--dev", "/dev", "--setenv", "PATH", "/usr/local/bin:/usr/bin", "node", "-v"]
    trials = {
        "warm": partial(create, warm),
        "pool empty": partial(create, cold),
        "resume": resume,
        "fork": fork,
        "runc run": _process(runc_run),
        "bubblewrap": _process(bubblewrap),
        "bare": _process([str(rootfs / "opt/conda-forge/bin/node"), "-v"]),
    }
    targets = {"warm": 0.4, "pool empty": 1.5, "resume": 1.5}
    work = "create until `node -v` returns"
    return compare(work, trials, peer="runc run", rounds=rounds, targets=targets, pause=until_idle)


def _many_at_once(
    warm: Installation, cold: Installation, runc_run: Callable[[], list[str]], rounds: int
) -> list[Row]:
    def create(pinfold: Installation, stopwatch: Stopwatch) -> None:
        def first_command(client: Installation) -> Any:
            return _ask_version(client, client.create())

        clients = [Installation(pinfold.home) for _ in range(AT_ONCE)]
        for created in _at_once([partial(first_command, each) for each in clients], stopwatch):
            pinfold.delete(created)

    def runc(stopwatch: Stopwatch) -> None:
        _at_once([partial(_process(runc_run()), Stopwatch()) for _ in range(AT_ONCE)], stopwatch)

    # The pool sizes itself to demand, so it is warm from the second burst on.
    create(warm, Stopwatch())
    trials = {"warm": partial(create, warm), "pool empty": partial(create, cold), "runc run": runc}
    targets = {"warm": 0.5, "pool empty": 1.5}
    work = f"{AT_ONCE} at once, until the last returns"
    return compare(work, trials, peer="runc run", rounds=rounds, targets=targets, pause=until_idle)


def _at_once(calls: list[Callable[[], Any]], stopwatch: Stopwatch) -> list[Any]:
    go = threading.Event()
    with ThreadPoolExecutor(len(calls)) as threads:
        waiting = [threads.submit(lambda call: go.wait() and call(), call) for call in calls]
        with stopwatch():
            go.set()
            return [each.result() for each in waiting]


def _ask_version(pinfold: Installation, started: Any) -> Any:
    assert pinfold.run(started, "node", "-v").startswith("v24.")
    return started


def _later_command(pinfold: Installation, scratch: Path, rounds: int) -> list[Row]:
    def run(stopwatch: Stopwatch) -> None:
        with stopwatch():
            pinfold.run(created, "true")

    created = pinfold.create(timeout=3_600_000)
    with _idle_container(scratch, pinfold.default_rootfs()) as name:
        trials = {"pinfold": run, "runc exec": _process([*_runc(scratch), "exec", name, "true"])}
        rows = compare(
            "exec of `true`", trials, peer="runc exec", rounds=rounds, targets={"pinfold": 0.15}
        )
    pinfold.delete(created)
    return rows


def _process(argv: list[str]) -> Trial:
    def trial(stopwatch: Stopwatch) -> None:
        with stopwatch():
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True)

    return trial


def _bundle(directory: Path, rootfs: Path, argv: list[str]) -> Path:
    """What `runc spec` writes, with only the files, the command and the terminal changed."""
    directory.mkdir()
    subprocess.run(["runc", "spec", "--bundle", directory], check=True)
    spec = json.loads((directory / "config.json").read_text())
    spec["root"]["path"] = str(rootfs)
    spec["process"] |= {"args": argv, "terminal": False}
    (directory / "config.json").write_text(json.dumps(spec))
    return directory


@contextmanager
def _idle_container(scratch: Path, rootfs: Path) -> Iterator[str]:
    bundle, name = _bundle(scratch / "idle", rootfs, ["sleep", "3600"]), _name()
    start = [*_runc(scratch), "run", "--detach", "--bundle", str(bundle), name]
    quiet = subprocess.DEVNULL
    subprocess.run(start, stdin=quiet, stdout=quiet, stderr=quiet, check=True)
    try:
        yield name
    finally:
        subprocess.run([*_runc(scratch), "delete", "--force", name], check=True)


def _runc(scratch: Path) -> list[str]:
    return ["runc", "--root", str(scratch / "state")]


def _name() -> str:
    return f"pinfold-peer-{secrets.token_hex(4)}"
