"""This module runs the launcher, the C program in launcher/ that takes a container's steps."""

import errno
import itertools
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from pinfold.host.linux.files import closing_fd
from pinfold.model.errors import UnavailableError

LAUNCHER_PROGRAM = Path(__file__).with_name("pinfold-launcher")

Step = tuple[str, ...]
"""A step is a verb of launcher/main.c with its arguments."""


def tolerating(error: int, step: Step) -> Step:
    return ("tolerate", str(error), *step) if error else step


def if_it_exists(step: Step) -> Step:
    return tolerating(errno.ENOENT, step)


def launch(program: Path, steps: Iterable[Step]) -> int:
    """Take the steps, and return the pid of the container's first process, which is our child.

    This blocks. After a failure, destroy the cgroup and remove the socket.
    """
    argv = [str(program), *itertools.chain.from_iterable(steps)]
    with closing_fd(os.memfd_create("launch")) as report:
        launcher = subprocess.Popen(argv, stdout=report, env={}, start_new_session=True)
        code = launcher.wait()
        said = os.pread(report, 4096, 0).decode(errors="replace").splitlines()
    if code == 0 and len(said) == 1:
        return int(said[0])
    if code == 0:
        # The first process named the step that failed, and is exiting.
        os.waitpid(int(said[-1]), 0)
    cause = said[0] if said else f"the launcher's exit code was {code}"
    raise UnavailableError(
        f"The sandbox could not be started: {cause}. `pinfold doctor` checks what it needs."
    )
