"""What isolates a session."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["container", "microvm"]
Accelerator = Literal["kvm", "emulation"]

EMULATION_WARNING = (
    "MicroVMs are emulated on this machine. That is slow, and QEMU does not count emulation as a "
    "security boundary."
)


@dataclass(frozen=True, slots=True)
class MicrovmReport:
    """What virtual machines run on here."""

    accelerator: Accelerator
    why_emulated: str | None
    versions: dict[str, str]
    """Of QEMU, the kernel and virtiofsd."""
