"""What an operator waits for: the first set-up, a later one, a backup and a restore.

Each is timed once. The first set-up fetches packages, so it depends on the nearest mirror.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.installation import SANDBOXES, Installation, installation
from benchmarks.rows import AnyRow, SizeRow
from benchmarks.timing import Stopwatch, process, progress, summarise

DRIVE_MIB = 1024


def measure(pinfold: Installation, rounds: int) -> Iterator[AnyRow]:
    with tempfile.TemporaryDirectory(prefix="pinfold-benchmark-", dir="/var/tmp") as scratch:
        yield from _set_up(Path(scratch, "cache"))
        yield from _back_up(pinfold, Path(scratch))


def _set_up(cache: Path) -> Iterator[AnyRow]:
    progress(f"  {(work := '`pinfold setup` of a new home')}")
    times = {}
    for name in ("first on the machine", "from the cache of layers"):
        with installation(f'[images]\ncache = "{cache}"') as fresh:
            times[name] = [fresh.setup_seconds * 1000]
            in_home = _megabytes(fresh.home / "images")
    yield from summarise(work, times, peer="first on the machine")
    yield SizeRow("the built-in images on disk", "in a home", in_home)
    yield SizeRow("the built-in images on disk", "in the cache", _megabytes(cache))


def _back_up(pinfold: Installation, scratch: Path) -> Iterator[AnyRow]:
    progress(f"  {(work := f'backup of a drive of {DRIVE_MIB} MiB, and the images')}")
    pinfold.call("POST", f"{SANDBOXES}/drives/data")
    writer = pinfold.create(timeout=3_600_000, mounts={"/data": {"drive": "data"}})
    pinfold.run(writer, "sh", "-c", f"head -c {DRIVE_MIB}M /dev/urandom > /data/file; sync")
    file, restored = scratch / "backup", scratch / "restored"

    def command(home: Path, *arguments: object) -> list[str]:
        pinfold = [sys.executable, "-m", "pinfold", *map(str, arguments)]
        return ["env", f"PINFOLD_HOME={home}", *pinfold]

    commands = {
        "backup": command(pinfold.home, "backup", file),
        "restore --check": command(restored, "restore", "--check", file),
        "restore": command(restored, "restore", file),
        "cp and sync": ["sh", "-c", 'cp "$0" "$0.copy" && sync "$0.copy"', str(file)],
    }
    times = {}
    for name, argv in commands.items():
        os.sync()
        process(argv)(stopwatch := Stopwatch())
        times[name] = [stopwatch.seconds * 1000]
    yield from summarise(work, times, peer="cp and sync")
    yield SizeRow(work, "its file", file.stat().st_size / 1e6)


def _megabytes(path: Path) -> float:
    return int(subprocess.check_output(["du", "-sB1", path]).split()[0]) / 1e6
