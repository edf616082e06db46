"""Names the engines, which are what isolates a session."""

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
    """Says what microVMs run on, on this machine."""

    accelerator: Accelerator
    why_emulated: str | None
    versions: dict[str, str]
    """The versions of QEMU, the kernel and virtiofsd."""
