"""Time to a first command and to a later one, beside runc and bubblewrap on the same files."""

import json
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, Trial, compare


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    with tempfile.TemporaryDirectory(prefix="pinfold-peer-") as scratch:
        return _first_command(pinfold, Path(scratch), rounds) + _later_command(
            pinfold, Path(scratch), rounds
        )


def _first_command(pinfold: Installation, scratch: Path, rounds: int) -> list[Row]:
    def create_and_run(stopwatch: Stopwatch) -> None:
        with stopwatch():
            created = pinfold.create()
            version = pinfold.run(created, "node", "-v")
        assert version.startswith("v24.")
        pinfold.delete(created)

    rootfs = pinfold.default_rootfs()
    bubblewrap = ["bwrap", "--unshare-all", "--ro-bind", str(rootfs), "/", "--proc", "/proc"]
    bubblewrap += ["--dev", "/dev", "--setenv", "PATH", "/usr/local/bin:/usr/bin", "node", "-v"]
    bundle = _bundle(scratch / "run", rootfs, ["node", "-v"])
    trials = {
        "pinfold": create_and_run,
        "runc run": _process([*_runc(scratch), "run", "--bundle", str(bundle), _name()]),
        "bubblewrap": _process(bubblewrap),
    }
    return compare("create until `node -v` returns", trials, peer="runc run", rounds=rounds)


def _later_command(pinfold: Installation, scratch: Path, rounds: int) -> list[Row]:
    def run(stopwatch: Stopwatch) -> None:
        with stopwatch():
            pinfold.run(created, "true")

    created = pinfold.create(timeout=3_600_000)
    with _idle_container(scratch, pinfold.default_rootfs()) as name:
        trials = {"pinfold": run, "runc exec": _process([*_runc(scratch), "exec", name, "true"])}
        rows = compare("exec of `true`", trials, peer="runc exec", rounds=rounds)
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
