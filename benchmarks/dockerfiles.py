"""`pinfold image build` beside Debian's `buildah build --layers`, as whole processes.

Both build one two-stage Dockerfile on the same base, which each has already, with no network. The
context is Pinfold's own source. For a first build, neither has a step or the context cached.
buildah runs steps with its lightest isolation, a chroot, on its overlay driver. One base is
busybox, and the other has the default image's files.
"""

import compileall
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pinfold as package
from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, compare, until_idle
from pinfold import Images, Storage
from tests.support.buildah import Buildah
from tests.support.oci import busybox_archive

FIRST_TARGET, REBUILD_TARGET = 1.0, 0.5
_PINFOLD = str(Path(sys.executable).with_name("pinfold"))
_DOCKERFILE = """
FROM {base} AS build
USER root
WORKDIR /src
COPY lock .
RUN mkdir /deps && for n in $(seq 500); do cat lock > /deps/$n; done
COPY source source
RUN tar -cf /bundle.tar source

FROM {base}
USER root
WORKDIR /app
COPY --from=build /deps deps
COPY --from=build /bundle.tar .
RUN tar -xf bundle.tar && rm bundle.tar
ENV MODE=production
CMD ["sh"]
"""
_STEPS = 9


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    source, client = Path(package.__file__).parent, pinfold.client()
    compileall.compile_dir(source, quiet=1)
    with tempfile.TemporaryDirectory(prefix="pinfold-peer-", dir="/var/tmp") as name:
        scratch = Path(name)
        context, buildah = scratch / "context", Buildah(scratch / "buildah")
        shutil.copytree(source, context / "source", ignore=shutil.ignore_patterns("__pycache__"))
        (archive := scratch / "base.tar").write_bytes(busybox_archive())
        Images.import_archive(archive, name="busybox", client=client)
        for base in ("busybox", "default"):
            archive.unlink()
            Images.export(base, archive, client=client)
            _load(buildah, base, archive, context)
            (context / "Dockerfile").write_text(_DOCKERFILE.format(base=base))
            yield from _on_base(base, _Contest(pinfold, buildah, context), max(rounds // 10, 1))


def _load(buildah: Buildah, base: str, archive: Path, context: Path) -> None:
    """Give buildah a base's files with a history, without which it would cache no step on it."""
    buildah.load(f"{base}-files", archive.read_bytes())
    (context / "Dockerfile").write_text(f"FROM scratch\nCOPY --from={base}-files / /\n")
    buildah.build(context, base)


class _Contest:
    """Changes the context, and times one side's build of it."""

    def __init__(self, pinfold: Installation, buildah: Buildah, context: Path) -> None:
        self._pinfold, self._buildah, self._context = pinfold, buildah, context
        self._edits = itertools.count()

    def first(self, side: str, stopwatch: Stopwatch) -> None:
        # Every step that makes a file depends on the lock.
        self._edit("lock")
        if side == "pinfold":
            Storage.gc(build_cache=True, client=self._pinfold.client())
        until_idle()
        self.build(side, stopwatch)

    def edited(self, side: str, stopwatch: Stopwatch) -> None:
        self._edit("source/note")
        self.build(side, stopwatch)

    def unchanged(self, side: str, stopwatch: Stopwatch) -> None:
        said = self.build(side, stopwatch)
        if said.count("(cached)") + said.count("Using cache") < _STEPS:
            raise RuntimeError(f"{side} did not use its cache:\n{said}")

    def build(self, side: str, stopwatch: Stopwatch) -> str:
        """Return the progress that the build printed."""
        argv = [_PINFOLD, "image", "build", str(self._context), "--name", "app"]
        env = {**os.environ, "PINFOLD_HOME": str(self._pinfold.home)}
        with stopwatch():
            if side == "pinfold":
                done = subprocess.run(argv, env=env, capture_output=True, check=True, text=True)
                return done.stderr
            return str(self._buildah.build(self._context, "app").stdout)

    def _edit(self, name: str) -> None:
        (self._context / name).write_text(f"{next(self._edits)}\n" * 100)


def _on_base(base: str, contest: _Contest, rounds: int) -> Iterator[Row]:
    sides = ("pinfold", "buildah")
    for work, trial, target in (
        ("A first build", contest.first, FIRST_TARGET),
        ("A rebuild with nothing changed", contest.unchanged, REBUILD_TARGET),
        ("A rebuild with one file changed", contest.edited, None),
    ):
        for side in sides if trial != contest.first else ():
            contest.build(side, Stopwatch())
        yield from compare(
            f"{work}, on {base}",
            {side: partial(trial, side) for side in sides},
            peer="buildah",
            rounds=rounds,
            targets={"pinfold": target} if target else None,
            pause=until_idle,
        )
