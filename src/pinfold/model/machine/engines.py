"""Names the engines, which are what isolates a session."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["container", "microvm"]
Accelerator = Literal["kvm", "emulation"]


@dataclass(frozen=True, slots=True)
class MicrovmReport:
    """Says what microVMs run on, on this machine."""

    kvm_risk: str | None
    """Why KVM is tried here only with an operator's consent."""
    accelerator: Accelerator | None = None
    """This is None until the engine is set up."""
    warning: str | None = None
    versions: dict[str, str] | None = None
    """The versions of QEMU, the kernel and virtiofsd."""


@dataclass(frozen=True, slots=True)
class Renewal:
    """Says which parts of the microVM engine's set-up an operator wants done again."""

    rebuild: bool = False
    """Fetch a current QEMU and kernel."""
    probe: bool = False
    """Try KVM, and any template that did not restore."""
    accept_risk: bool = False
    """Let `probe` try KVM even where that may take the machine down."""
