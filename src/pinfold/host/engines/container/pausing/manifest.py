"""The manifest is the file of a dump that holds what criu's own images do not."""

import dataclasses
import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.cgroups.tree import SessionCgroup
from pinfold.host.engines.container import spec
from pinfold.host.engines.pausing import RestoreError
from pinfold.host.ids import IdRange

GUEST_PROGRAM = "guest"
"""The file with the guest's program, which may be older than the server that restores it."""

_FILE = "manifest.json"
_VERSION = 1
_PROCESSOR = re.compile(r"(?m)^(?:vendor_id|model|cpu family|flags|Features|CPU part)\s*: (.*)")


@dataclass(frozen=True, slots=True)
class Manifest:
    """Describes a dumped container. Thread ids are those inside it."""

    machine: dict[str, str]
    """What a restore needs to be the same, by the words for it."""
    mount_flags: dict[str, str]
    """The flags of every mount, by its mount point."""
    mounts: list[str]
    """The mount points of what the host provides. An image names each by its index here."""
    drives: dict[str, bool]
    """Whether each drive is read-only, by its path."""
    open_drive_files: dict[str, list[int]]
    """The size and the time of each file of a drive that a process has open."""
    owners: dict[str, dict[str, list[int]]]
    """The owner, group and mode of each pipe and socket, by a process and its descriptor."""
    filter: str
    """The container's seccomp filter, in hexadecimal."""
    capabilities: int
    """The bounding set of the container, as bits."""
    cgroups: list[tuple[str, str, dict[str, str]]]
    """The controller, path and settings of each cgroup that was added since the launch."""
    confinement: dict[str, str]
    """The credentials and seccomp state of each thread."""
    affinities: dict[str, list[int]]
    """For each thread that chose some of the container's processors, their ranks among those."""
    sizes: dict[str, int]
    """The size of each of the dump's other files. criu takes a missing one for an empty one."""

    def write(self, dump: Path) -> None:
        (dump / _FILE).write_text(json.dumps({"version": _VERSION, **dataclasses.asdict(self)}))

    @classmethod
    def read(cls, dump: Path) -> "Manifest":
        try:
            fields = json.loads((dump / _FILE).read_bytes())
            if fields.pop("version") != _VERSION:
                raise RestoreError("another version of Pinfold saved them")
            manifest = cls(**fields)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise RestoreError("the dump is damaged") from None
        if manifest.sizes != sizes_in(dump):
            raise RestoreError("the dump is damaged")
        return manifest


def sizes_in(dump: Path) -> dict[str, int]:
    return {each.name: each.stat().st_size for each in dump.iterdir() if each.name != _FILE}


def describe_machine(ids: IdRange, cgroup: SessionCgroup) -> dict[str, str]:
    kernel = os.uname()
    return {
        "kernel": f"{kernel.release} {kernel.version} {kernel.machine}",
        "processor": _processor(),
        "range of user ids": ids.id_map,
        "set of cgroups": " ".join(sorted(map(",".join, spec.hierarchies(cgroup).values()))),
    }


@functools.cache
def _processor() -> str:
    return "; ".join(_PROCESSOR.findall(Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
