"""A machine's makeup is all that its saved state depends on, and that a restore must match."""

import base64
import dataclasses
import hashlib
import json
import math
import platform
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pinfold.host.engines.contract import Plan
from pinfold.host.engines.microvm import disks, kvm, qemu
from pinfold.host.engines.microvm.templates import Setup

_FORMAT = 1
_SUPERBLOCK = slice(1024, 1152)
"""Of an EROFS disk. It has a random id, so an image that was packed again differs here."""
_COUNTER_TOLERANCE = 0.001


@dataclass(frozen=True, slots=True)
class Makeup:
    """Describes what a machine was started on.

    QEMU carries it as its name, so that it outlasts the server. One that lies can only spoil its
    own dumps, since a makeup is compared and never acted on.
    """

    traits: dict[str, str]
    """Each is named as a message would name it."""
    counter_khz: int

    @staticmethod
    def of(setup: Setup, plan: Plan) -> "Makeup":
        """Describe a machine that starts now. Its image must be packed already."""
        hardware = setup.hardware(plan.resources)
        command = qemu.qemu_command(dataclasses.replace(hardware, counter_khz=0), "resumed")
        is_emulated = hardware.accelerator == "emulation"
        traits = {
            "format": str(_FORMAT),
            "build of QEMU and its kernel": setup.toolchain.root.name,
            "accelerator": hardware.accelerator,
            "processor or host kernel": "" if is_emulated else _digest(_host_of_kvm()),
            "size": f"{hardware.cpus} {hardware.memory_mib} {disks.disk_size(plan.resources)}",
            "set of drives": _digest([(each.path, each.read_only) for each in plan.drives]),
            "set of devices": _digest(command),
            "copy of the image": _digest(_superblock(plan.image)),
        }
        return Makeup(traits, hardware.counter_khz if is_emulated else 0)

    @staticmethod
    def decode(text: str) -> "Makeup":
        """Read what `encode` wrote. Raise ValueError for anything else."""
        try:
            found = json.loads(base64.b64decode(text, validate=True))
            return Makeup(dict(found["traits"]), int(found["counter_khz"]) % (1 << 32))
        except (LookupError, TypeError, OverflowError, RecursionError) as error:
            raise ValueError("not a makeup") from error

    def encode(self) -> str:
        """Return text that has no comma, which would split one of QEMU's options."""
        return base64.b64encode(json.dumps(dataclasses.asdict(self)).encode()).decode()

    def difference(self, saved: "Makeup") -> str | None:
        """Name the first thing that keeps a machine of the makeup `saved` from running as this."""
        for name, value in self.traits.items():
            if saved.traits.get(name) != value:
                return name
        # An emulated kernel counts time by the host's counter, at the rate that it was told.
        if not math.isclose(self.counter_khz, saved.counter_khz, rel_tol=_COUNTER_TOLERANCE):
            return "processor"
        return None


def _host_of_kvm() -> tuple[str, str]:
    """Return what decides the features that KVM gives a machine."""
    return kvm.this_computer().processor, platform.release()


def _superblock(rootfs: Path) -> bytes:
    with (disks.image_directory(rootfs) / PurePosixPath(qemu.IMAGE_DISK).name).open("rb") as disk:
        return disk.read(_SUPERBLOCK.stop)[_SUPERBLOCK]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
