"""The worker runs the launcher, the C program in launcher/ that takes a container's steps."""

import itertools
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container.spec import Step, container_spec
from pinfold.host.engines.container.staging import STAGED_LAUNCHER
from pinfold.host.ids import IdRange
from pinfold.host.linux.files import closing_fd
from pinfold.model.machine.execution import Resources


def command_line(steps: Iterable[Step]) -> list[str]:
    return [str(STAGED_LAUNCHER), *itertools.chain.from_iterable(steps)]


def launch(
    cgroup: SessionCgroup,
    socket: Path,
    ids: IdRange,
    resources: Resources,
    kvm: Path | None,
    pausable: bool,
) -> tuple[int | None, str | None]:
    """Start a container, and return its first process's pid and the step that failed, if any.

    That process becomes the server's child. After a failure, destroy what has been made.
    """
    steps = container_spec(
        cgroup=cgroup, socket=socket, ids=ids, resources=resources, kvm=kvm, pausable=pausable
    )
    with closing_fd(os.memfd_create("launch")) as report:
        code = subprocess.call(command_line(steps), stdin=report, stdout=report, env={})
        said = os.pread(report, 4096, 0).decode(errors="replace").splitlines()
    if code:
        return None, said[0] if said else f"the launcher's exit code was {code}"
    # The first process names a step of its own that fails, before the launcher prints its pid.
    *failures, pid = said
    return int(pid), failures[0] if failures else None
