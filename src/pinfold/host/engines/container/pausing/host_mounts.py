"""Says which of a container's mounts the host provides, so that criu leaves them out of a dump.

criu saves the others: the kernel's own filesystems, and those in memory with their files.
"""

import os
import re
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import size, spec, staging

GUEST = f"/{spec.GUEST_PATH}"


def sources(cgroup: SessionCgroup) -> dict[str, str]:
    """Map each mount point that the launcher may cover with a path of the host's to that path."""
    found = {f"/dev/{name}": f"/dev/{name}" for name in spec.DEVICES}
    for path in spec.MASKED.split():
        found[f"/{path}"] = str(staging.BLANK) if os.path.isdir(f"/{path}") else "/dev/null"
    for directory, controllers in spec.hierarchies(cgroup).items():
        found[f"/sys/fs/cgroup/{','.join(controllers)}".rstrip("/")] = directory
    return found | {f"/{size.PROCESSORS}": str(staging.STAGED_PROCESSORS)}


def mounts_of(pid: int) -> dict[str, str]:
    """Return the flags of each of a process's mount points, as in "ro,nodev"."""
    found = {}
    for line in Path(f"/proc/{pid}/mountinfo").read_bytes().split(b"\n")[:-1]:
        point, options = line.split(b" ")[4:6]
        plain = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), point)
        found[os.fsdecode(plain)] = options.decode()
    return found


def is_drive(point: str) -> bool:
    return point.split("/")[1] not in ("", *staging.MOUNT_POINTS)
