"""This module decides when KVM may be tried, and remembers what each trial found.

Where KVM is nested, a trial can take the whole machine down. So there, and wherever one never
finished, a trial needs an operator's consent, and its verdict stands until the next one. Elsewhere
KVM is tried again after each reboot, and with each toolchain.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.engines.container import staging
from pinfold.host.linux.files import read_small
from pinfold.model.io.durable import write_durably
from pinfold.model.machine.engines import Accelerator

_NESTED = "This machine is itself a virtual machine, and trying KVM in one can take it down."
_UNFINISHED = "The last trial of KVM did not finish, and may have taken this machine down."
_HYPERVISOR_VENDORS = ("Bochs", "innotek", "Parallels", "QEMU", "VMware", "Xen")


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verdict says what keeps microVMs from using KVM, or from starting as clones under it."""

    why_emulated: str | None = None
    why_cold: str | None = None

    @property
    def accelerator(self) -> Accelerator:
        return "emulation" if self.why_emulated else "kvm"


@dataclass(frozen=True, slots=True)
class Computer:
    """Describes the machine that Pinfold runs on."""

    identity: str
    """This differs where a copy of the disk is booted, for which no earlier verdict holds."""
    boot_id: str
    is_virtual: bool
    processor: str = ""
    """The model, with its microcode and its features."""


@dataclass(frozen=True, slots=True)
class _Trial:
    computer: str
    boot_id: str
    toolchain: str
    finished: bool = True
    why_emulated: str | None = None
    why_cold: str | None = None


class KvmTrials:
    """Keeps the last trial of KVM, which all homes that allow KVM share."""

    def __init__(self, directory: Path, *, allow_kvm: bool) -> None:
        self._file = directory / "trial.json"
        self._allow_kvm = allow_kvm
        if allow_kvm and not self._file.exists():
            self._inherit(directory / "probe.json")

    def risk(self) -> str | None:
        """Say why a trial needs an operator's consent, if there can be one and it does."""
        if self._why_untriable():
            return None
        if self.is_unfinished():
            return _UNFINISHED
        return _NESTED if this_computer().is_virtual else None

    def is_unfinished(self) -> bool:
        """Say whether a trial is running, or has died. Only the cache's lock tells them apart."""
        last = self._last()
        return bool(last and not last.finished)

    def verdict(
        self, toolchain: str, *, again: bool = False, consent: bool = False
    ) -> Verdict | None:
        """Return the verdict that stands, or None if a trial is due. `again` asks for one."""
        if why := self._why_untriable():
            return Verdict(why)
        last, risk = self._last(), self.risk()
        if again and (consent or not risk):
            return None
        if not last:
            return Verdict(f"KVM has not been tried. {risk}") if risk else None
        if risk or (last.boot_id, last.toolchain) == (this_computer().boot_id, toolchain):
            return Verdict(last.why_emulated, last.why_cold)
        return None

    async def run(self, toolchain: str, trial: Callable[[], Awaitable[Verdict]]) -> Verdict:
        """Run a trial, which counts as unfinished until it returns. Hold the cache's lock."""
        computer, earlier = this_computer(), self._last()
        subject = computer.identity, computer.boot_id, toolchain
        self._keep(_Trial(*subject, finished=False, why_emulated=_UNFINISHED))
        try:
            found = await trial()
        except BaseException:
            # It was cut short, as by Ctrl-C, and the machine is still up.
            self._keep(earlier)
            raise
        self._keep(_Trial(*subject, why_emulated=found.why_emulated, why_cold=found.why_cold))
        return found

    def _why_untriable(self) -> str | None:
        if not self._allow_kvm:
            return "engine.kvm is false in config.toml."
        return None if staging.KVM.exists() else f"There is no {staging.KVM}."

    def _last(self) -> _Trial | None:
        if not self._allow_kvm:
            return None
        try:
            last = _Trial(**json.loads(self._file.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            return _Trial("", "", "", finished=False, why_emulated=_UNFINISHED)
        return last if last.computer == this_computer().identity else None

    def _keep(self, trial: _Trial | None) -> None:
        if trial:
            write_durably(self._file, json.dumps(dataclasses.asdict(trial)).encode())
        else:
            self._file.unlink()

    def _inherit(self, probe: Path) -> None:
        """Take over a trial that the first release passed since the machine booted.

        It noted only a trial's end, so a pass from an earlier boot may hide a crash after it.
        """
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            found, computer = json.loads(probe.read_bytes()), this_computer()
            toolchain, boot_id = str(found["basis"]).split()
            if found["why_emulated"] is None and boot_id == computer.boot_id:
                self._keep(_Trial(computer.identity, boot_id, toolchain))


@functools.cache
def this_computer(root: Path = Path("/")) -> Computer:
    """Describe the machine. A hypervisor may hide its processor flag, so its maker counts too."""

    def text(path: str) -> str:
        with contextlib.suppress(OSError):
            return read_small(str(root / path)).decode(errors="replace").strip()
        return ""

    lines = (line.partition(":") for line in text("proc/cpuinfo").splitlines())
    processor = {key.strip(): value.strip() for key, _, value in reversed(list(lines))}
    flags = processor.get("flags", "hypervisor").split()
    return Computer(
        f"{processor.get('model name')} {text('sys/class/dmi/id/product_uuid')}",
        text("proc/sys/kernel/random/boot_id"),
        "hypervisor" in flags
        or text("sys/class/dmi/id/sys_vendor").startswith(_HYPERVISOR_VENDORS),
        " ".join(processor.get(key, "") for key in ("model name", "microcode", "flags")),
    )
