"""Snapshots, forks, reader mounts, commits and diffs: beside `cp -a`, and as files multiply."""

from collections.abc import Iterator
from typing import Any

from benchmarks.installation import SANDBOXES, Installation
from benchmarks.timing import Row, Stopwatch, Trial, compare, until_idle

FILES = 100_000
TOTAL_BYTES = 1 << 30
SNAPSHOTS = 1000
SMALL_DRIVE_FILES = 5000
LARGE_DRIVE_FILES = 500_000

_FILL = """
import os, sys
top, files, total = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
for number in range(files):
    if number % 100 == 0:
        os.makedirs(directory := f"{top}/{number // 10000}/{number // 100}")
    with open(f"{directory}/{number}", "wb") as file:
        file.write(os.urandom(total // files))
os.sync()
"""


class _Subject:
    """A running sandbox that holds the files twice: on its own disk, and on a drive it writes."""

    def __init__(self, pinfold: Installation, name: str, files: int) -> None:
        self._pinfold = pinfold
        self._name = name
        pinfold.call("POST", f"{SANDBOXES}/drives/{name}")
        self.created = pinfold.create(
            name=name, timeout=4 * 3_600_000, mounts={"/drive": {"drive": name}}
        )
        for top in ("/vercel/files", "/drive/files"):
            pinfold.run(self.created, "python", "-c", _FILL, top, str(files), str(TOTAL_BYTES))
        self.snapshot(Stopwatch())

    def trials(self, suffix: str = "") -> dict[str, Trial]:
        named = {"snapshot": self.snapshot, "fork": self.fork, "reader mount": self.read}
        return {name + suffix: trial for name, trial in named.items()}

    def snapshot(self, stopwatch: Stopwatch) -> None:
        # So that there is something new to save.
        self._pinfold.run(self.created, "sh", "-c", "date +%N > /vercel/changed")
        with stopwatch():
            self._pinfold.on_session(self.created, "snapshot", stop=False)

    def fork(self, stopwatch: Stopwatch) -> None:
        with stopwatch():
            forked = self._pinfold.call("POST", f"{SANDBOXES}/{self._name}/fork")
        self._check_and_delete(forked, "/vercel")

    def read(self, stopwatch: Stopwatch) -> None:
        with stopwatch():
            mounts = {"/drive": {"drive": self._name, "mode": "snapshot"}}
            reader = self._pinfold.create(mounts=mounts)
        self._check_and_delete(reader, "/drive")

    def create_empty(self, stopwatch: Stopwatch) -> None:
        """The part of a fork or a reader mount that is the boot of its sandbox."""
        with stopwatch():
            created = self._pinfold.create()
        self._pinfold.delete(created)

    def copy(self, stopwatch: Stopwatch) -> None:
        """Straight on btrfs, where cp shares data by reflink, and without waiting for the disk."""
        with stopwatch():
            self._pinfold.run(self.created, "cp", "-a", "/drive/files", "/drive/copy")
        self._pinfold.run(self.created, "sh", "-c", "rm -r /drive/copy && sync")

    def _check_and_delete(self, created: Any, top: str) -> None:
        self._pinfold.run(created, "test", "-s", f"{top}/files/9/999/99999")
        self._pinfold.delete(created)


class _Drive:
    """A drive of small files, whose latest version differs from the one before in one file."""

    def __init__(self, pinfold: Installation, files: int) -> None:
        self._pinfold = pinfold
        self._name = f"files-{files}"
        pinfold.call("POST", f"{SANDBOXES}/drives/{self._name}")
        self._write(Stopwatch(), "python", "-c", _FILL, "/drive", str(files), str(100 * files))
        self.commit(Stopwatch())

    def commit(self, stopwatch: Stopwatch) -> None:
        self._write(stopwatch, "sh", "-c", "date +%N > /drive/0/25/2550")

    def diff(self, stopwatch: Stopwatch) -> None:
        with stopwatch():
            found = self._pinfold.call("GET", f"/pinfold/v1/drives/{self._name}/diff")
        if [change["path"] for change in found["changes"]] != ["0/25/2550"]:
            raise RuntimeError(f"The diff is wrong: {found}")

    def _write(self, stopwatch: Stopwatch, *argv: str) -> None:
        """Run a command in a new writer. Only its stop, which commits a version, is timed."""
        mounts = {"/drive": {"drive": self._name}}
        writer = self._pinfold.create(timeout=3_600_000, persistent=False, mounts=mounts)
        self._pinfold.run(writer, *argv)
        with stopwatch():
            self._pinfold.on_session(writer, "stop")
        self._pinfold.delete(writer)


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    driver = pinfold.call("GET", "/pinfold/v1/storage")["storage"]["driver"]
    if driver != "btrfs":
        raise RuntimeError("This benchmark is for the btrfs driver. See `pinfold doctor`.")
    rounds = max(rounds // 5, 3)
    yield from _one_file_changes(pinfold, rounds)
    yield from _copies(pinfold, rounds)


def _one_file_changes(pinfold: Installation, rounds: int) -> Iterator[Row]:
    small, large = _Drive(pinfold, SMALL_DRIVE_FILES), _Drive(pinfold, LARGE_DRIVE_FILES)
    few, many = f"{SMALL_DRIVE_FILES:,} files", f"{LARGE_DRIVE_FILES:,} files"
    works = {
        "one-file drive diff": {few: small.diff, many: large.diff},
        "one-file drive commit": {few: small.commit, many: large.commit},
    }
    for work, trials in works.items():
        yield from compare(
            work, trials, peer=few, rounds=rounds, targets={many: 2}, pause=until_idle
        )


def _copies(pinfold: Installation, rounds: int) -> Iterator[Row]:
    plain = _Subject(pinfold, "plain", FILES)
    trials = {**plain.trials(), "empty create": plain.create_empty, "cp -a": plain.copy}
    targets = dict.fromkeys(plain.trials(), 0.01)
    work = "1 GB in 100,000 files"
    yield from compare(
        work, trials, peer="cp -a", rounds=min(rounds, 5), targets=targets, pause=until_idle
    )

    large = _Subject(pinfold, "large", 10 * FILES)
    old = _Subject(pinfold, "old", FILES)
    for _ in range(SNAPSHOTS - 1):
        old.snapshot(Stopwatch())
    for name, trial in plain.trials().items():
        trials = {
            "100,000 files": trial,
            "1,000,000 files": large.trials()[name],
            "after 1,000 snapshots": old.trials()[name],
        }
        targets = {"1,000,000 files": 2, "after 1,000 snapshots": 2}
        yield from compare(
            name, trials, peer="100,000 files", rounds=rounds, targets=targets, pause=until_idle
        )
