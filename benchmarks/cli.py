"""The whole process of `pinfold exec`, beside the same Python doing nothing.

Both have their bytecode cached, as after an install, and /dev/null for stdin.
"""

import compileall
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pinfold as package
from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, compare

TARGET = 5.0


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    env["PINFOLD_HOME"] = str(pinfold.home)

    def trial(argv: list[str], stopwatch: Stopwatch) -> None:
        with stopwatch():
            subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, check=True)

    created = pinfold.create(timeout=3_600_000)
    start = [str(Path(sys.executable).with_name("pinfold")), "exec"]
    end = [created["sandbox"]["name"], "--", "true"]
    trials = {
        "pinfold": partial(trial, [*start, *end]),
        "pinfold, with options": partial(trial, [*start, "-e", "A=b", "-w", "/tmp", *end]),
        "python -c pass": partial(trial, [sys.executable, "-c", "pass"]),
    }
    work, targets = "`pinfold exec NAME -- true`", {"pinfold": TARGET}
    rows = compare(work, trials, peer="python -c pass", rounds=rounds, targets=targets)
    pinfold.delete(created)
    return rows
