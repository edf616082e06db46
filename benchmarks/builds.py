"""`npm install` and a C build in a sandbox, beside the same on the host.

Both sides run the default image's programs on as many processors, from a warm page cache, and
neither syncs. npm installs the lock of one of the examples, offline, from a cache that the host's
npm fills beforehand. The C project is the guest. Pinfold's time includes the API call.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.chroot import chrooted
from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, compare
from pinfold import Sandbox

TARGET = 1.15
_REPOSITORY = Path(__file__).parents[1]
_NPM_PROJECT = _REPOSITORY / "examples/vercel/openai-agents"
_NPM_OPTIONS = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier")
_MAKEFILE = """
CFLAGS = @compile_flags.txt -O2 -g -w
guest: $(patsubst %.c,%.o,$(shell find . -name '*.c'))
\t$(CC) -o $@ $^
"""


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory(prefix="pinfold-peer-", dir="/var/tmp") as scratch,
        Sandbox.create(client=pinfold.client(), timeout="1h") as sandbox,
    ):
        work = Path(scratch, "work")
        cpus = sorted(os.sched_getaffinity(0))[: sandbox.info.vcpus]
        builds = {
            "`npm install`": (_prepare_npm(work / "npm"), "rm -r npm/node_modules"),
            "A C build": (_prepare_c(work / "c", len(cpus)), "rm c/guest $(find c -name '*.o')"),
        }
        sandbox.files.upload(work, "/tmp/work")
        host = ["taskset", "--cpu-list", ",".join(map(str, cpus))]
        host += chrooted(pinfold.default_rootfs(), tmp=Path(scratch))

        def on_host(argv: list[str]) -> None:
            subprocess.run([*host, *argv], stdout=subprocess.DEVNULL, check=True)

        sides = {"pinfold": partial(sandbox.run, check=True), "the host": on_host}

        def trial(side: str, build: str, clean: str, stopwatch: Stopwatch) -> None:
            with stopwatch():
                sides[side](_in_work(build))
            sides[side](_in_work(clean))

        for name, scripts in builds.items():
            trials = {side: partial(trial, side, *scripts) for side in sides}
            for warm_up in trials.values():
                warm_up(Stopwatch())
            os.sync()
            yield from compare(
                name,
                trials,
                peer="the host",
                rounds=max(rounds // 10, 1),
                targets={"pinfold": TARGET},
            )


def _in_work(script: str) -> list[str]:
    return ["env", "-C", "/tmp/work", "HOME=/tmp/work", "sh", "-c", script]


def _prepare_npm(project: Path) -> str:
    project.mkdir(parents=True)
    for name in ("package.json", "package-lock.json"):
        shutil.copy(_NPM_PROJECT / name, project)
    # The cache files packages under their registry's address.
    registry = subprocess.check_output(["npm", "config", "get", "registry"], text=True).strip()
    options = ["--cache=../cache", f"--registry={registry}", *_NPM_OPTIONS]
    subprocess.run(["npm", "ci", *options], cwd=project, stdout=subprocess.DEVNULL, check=True)
    shutil.rmtree(project / "node_modules")
    return f"cd npm && npm install --offline {shlex.join(options)}"


def _prepare_c(project: Path, jobs: int) -> str:
    shutil.copytree(_REPOSITORY / "guest", project)
    (project / "Makefile").write_text(_MAKEFILE)
    return f"make --silent -C c -j {jobs}"
