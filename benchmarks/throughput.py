"""A gigabyte of output, of stdin and of one file each way, beside a pipe and `cp`.

Pinfold's side is the sync SDK. Its peers run the image's own `cat`, `head` and `cp` on the host.
Sources are in the page cache, and every copy makes a new file. An upload to a persistent sandbox is
on disk when it returns, so its peer is `cp` and then `sync`; nothing else here syncs.
"""

import os
import random
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.chroot import chrooted
from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, Trial, compare
from pinfold import Sandbox
from pinfold.model.units import GIB, MIB

SIZE = GIB
TARGET = 3.0
SMALL_WRITES_TARGET = 2.0
_SOURCE, _COPY = "/tmp/source", "/tmp/copy"
# The first writes 256 KiB at a time, and the second 8 KiB, as most programs do.
_PRINTERS = (["cat", _SOURCE], ["head", "-c", str(SIZE), _SOURCE])
_COUNTER = ["wc", "-c"]


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    def beside(work: str, ours: Trial, peer: str, theirs: Trial) -> list[Row]:
        trials = {"pinfold": ours, peer: theirs}
        target = SMALL_WRITES_TARGET if "`head`" in work else TARGET
        targets = None if "stdin" in work else {"pinfold": target}
        return compare(work, trials, peer=peer, rounds=max(rounds // 20, 1), targets=targets)

    create = partial(Sandbox.create, client=pinfold.client(), timeout="1h")
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-peer-", dir="/var/tmp") as scratch,
        create(persistent=False) as sandbox,
        create() as persistent,
    ):
        host = _Host(pinfold.default_rootfs(), Path(scratch))
        sandbox.files.upload(host.source, _SOURCE)
        os.sync()
        for argv in _PRINTERS:
            ours, theirs = partial(_output, sandbox, argv), partial(host.output, argv)
            yield from beside(f"1 GB of output from `{argv[0]}`", ours, "a pipe", theirs)
        yield from beside("1 GB of stdin", partial(_stdin, sandbox, host), "a pipe", host.stdin)
        yield from beside("1 GB down", partial(_download, sandbox, host), "cp", host.copy)
        yield from beside("1 GB up", partial(_upload, sandbox, host), "cp", host.copy)
        ours, theirs = partial(_upload, persistent, host), partial(host.copy, synced=True)
        yield from beside("1 GB up, to a persistent sandbox", ours, "cp and sync", theirs)


class _Host:
    def __init__(self, rootfs: Path, scratch: Path) -> None:
        self._chroot = chrooted(rootfs, tmp=scratch)
        self.source, self.target = scratch / "source", scratch / "copy"
        block = random.Random(0).randbytes(MIB)
        with self.source.open("wb") as file:
            file.writelines([block] * (SIZE // MIB))

    def output(self, argv: list[str], stopwatch: Stopwatch) -> None:
        with stopwatch(), subprocess.Popen([*self._chroot, *argv], stdout=subprocess.PIPE) as child:
            assert child.stdout
            size = sum(map(len, iter(partial(os.read, child.stdout.fileno(), 64 << 10), b"")))
        assert size == SIZE

    def stdin(self, stopwatch: Stopwatch) -> None:
        argv, pipe = [*self._chroot, *_COUNTER], subprocess.PIPE
        with stopwatch(), subprocess.Popen(argv, stdin=pipe, stdout=pipe) as child:
            assert child.stdin
            with self.source.open("rb") as file:
                child.stdin.writelines(iter(partial(file.read, MIB), b""))
            counted = child.communicate()[0]
        assert int(counted) == SIZE

    def copy(self, stopwatch: Stopwatch, *, synced: bool = False) -> None:
        # A reflink would copy nothing.
        script = f"cp --reflink=never {_SOURCE} {_COPY}" + f" && sync {_COPY}" * synced
        with stopwatch():
            subprocess.run([*self._chroot, "sh", "-c", script], check=True)
        self.remove_copy()

    def remove_copy(self) -> None:
        assert self.target.stat().st_size == SIZE
        self.target.unlink()


def _output(sandbox: Sandbox, argv: list[str], stopwatch: Stopwatch) -> None:
    with stopwatch(), sandbox.stream(argv) as output:
        size = sum(len(chunk.data) for chunk in output)
    assert size == SIZE


def _stdin(sandbox: Sandbox, host: _Host, stopwatch: Stopwatch) -> None:
    with stopwatch(), host.source.open("rb") as file:
        counted = sandbox.run(_COUNTER, stdin=file).stdout
    assert int(counted) == SIZE


def _download(sandbox: Sandbox, host: _Host, stopwatch: Stopwatch) -> None:
    with stopwatch():
        sandbox.files.download(_SOURCE, host.target)
    host.remove_copy()


def _upload(sandbox: Sandbox, host: _Host, stopwatch: Stopwatch) -> None:
    with stopwatch():
        sandbox.files.upload(host.source, _COPY)
    assert sandbox.files.stat(_COPY).size == SIZE
    sandbox.files.remove(_COPY)
