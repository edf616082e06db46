"""Whole processes of `pinfold`: `exec` and `run` beside the same Python doing nothing, and `rm` and
`ls` among many stopped sandboxes.

All have their bytecode cached, as after an install, and /dev/null for stdin and stdout. The 5,000
sandboxes are copies of one real sandbox's rows, each with a session, a command and a snapshot. The
one that `rm` removes is real.
"""

import compileall
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pinfold as package
from benchmarks.copies import multiplied
from benchmarks.installation import Installation, installation
from benchmarks.timing import Row, Stopwatch, compare, until_idle

MANY = 5000
FEW = 5
_PINFOLD = str(Path(sys.executable).with_name("pinfold"))
_PYTHON = "python -c pass"


def measure(pinfold: Installation, rounds: int) -> Iterator[Row]:
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    yield from _exec(pinfold, rounds)
    yield from _run(pinfold, rounds)
    with installation() as other:
        many, few = _with_stopped(pinfold, MANY), _with_stopped(other, FEW)
        yield from _rm(many, few, rounds)
        yield from _ls(many, max(rounds // 10, 1))


def _exec(pinfold: Installation, rounds: int) -> list[Row]:
    created = pinfold.create(timeout=3_600_000)
    start, end = [_PINFOLD, "exec"], [created["sandbox"]["name"], "--", "true"]
    trials = {
        "pinfold": partial(_time, pinfold, [*start, *end]),
        "pinfold, with options": partial(_time, pinfold, [*start, "-e", "A=b", "-w", "/tmp", *end]),
        _PYTHON: partial(_time, pinfold, [sys.executable, "-c", "pass"]),
    }
    work = "`pinfold exec NAME -- true`"
    rows = compare(work, trials, peer=_PYTHON, rounds=rounds, targets={"pinfold": 5})
    pinfold.delete(created)
    return rows


def _run(pinfold: Installation, rounds: int) -> list[Row]:
    trials = {
        "pinfold": partial(_time, pinfold, [_PINFOLD, "run", "--", "true"]),
        _PYTHON: partial(_time, pinfold, [sys.executable, "-c", "pass"]),
    }
    work, targets = "`pinfold run -- true`", {"pinfold": 7}
    return compare(work, trials, peer=_PYTHON, rounds=rounds, targets=targets, pause=until_idle)


def _rm(many: Installation, few: Installation, rounds: int) -> list[Row]:
    def trial(pinfold: Installation, stopwatch: Stopwatch) -> None:
        name = _add_stopped(pinfold)
        until_idle()
        _time(pinfold, [_PINFOLD, "rm", name], stopwatch)

    crowded, peer = f"among {MANY:,}", f"among {FEW}"
    trials = {crowded: partial(trial, many), peer: partial(trial, few)}
    return compare("`pinfold rm`", trials, peer=peer, rounds=rounds, targets={crowded: 1.3})


def _ls(pinfold: Installation, rounds: int) -> list[Row]:
    trials = {line: partial(_time, pinfold, [_PINFOLD, *line.split()]) for line in ("ls", "ls -q")}
    work = f"`pinfold ls` of {MANY:,}"
    return compare(work, trials, peer="ls -q", rounds=rounds, targets={"ls": 2})


def _with_stopped(pinfold: Installation, count: int) -> Installation:
    _add_stopped(pinfold)
    return multiplied(pinfold, count)


def _add_stopped(pinfold: Installation) -> str:
    created = pinfold.create()
    pinfold.run(created, "true")
    return str(pinfold.on_session(created, "stop")["sandbox"]["name"])


def _time(pinfold: Installation, argv: list[str], stopwatch: Stopwatch) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("PINFOLD_")}
    env["PINFOLD_HOME"] = str(pinfold.home)
    with stopwatch():
        subprocess.run(
            argv, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
        )
