"""A fork server whose servers find emulation where they look for KVM.

Their homes keep `engine.kvm = false`, which holds for any other server that is started there. These
pass over it, since their KVM is a harmless device. Their QEMU opens it, and then emulates.

The file `computer.json` in the home says what kind of machine it is, and `kvm.log` gets a line for
each QEMU that was to run with KVM. The file `qmp.log` gets each command that QEMU is sent.
"""

import asyncio
import contextlib
import json
import os
import signal
from pathlib import Path

from pinfold.host.engines.container import staging
from pinfold.host.engines.microvm import kvm, monitor, qemu, templates
from pinfold.host.engines.microvm.instance import VirtualMachine
from pinfold.model.home import current_home
from tests.support.fork_server import serve_requests

DEVICE = Path("/dev/loop-control")
"""A container may not use this, so opening it shows that the jail has its rule and its owner."""

_real_command = qemu.qemu_command
_real_call = monitor.Monitor.call
_real_frozen = VirtualMachine.frozen


def computer():
    return json.loads((current_home() / "computer.json").read_text())


def note(name, line):
    with (current_home() / name).open("a") as log:
        print(line, file=log)


def this_computer():
    return kvm.Computer(*(computer()[key] for key in ("identity", "boot_id", "is_virtual")))


def qemu_command(hardware, start, **options):
    command, fault = _real_command(hardware, start, **options), computer()["fault"]
    # Without options, it is only the key of a template.
    if hardware.accelerator != "kvm" or not options:
        return command
    note("kvm.log", start)
    if fault == "takes the machine down":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "does not boot":
        return command
    khz = json.loads((Path(computer()["cache"]) / "counter.json").read_text())
    emulated = qemu.Hardware("emulation", *khz.values(), hardware.cpus, hardware.memory_mib)
    # As under KVM, the processor can nest and there is no clock, unless the options say otherwise.
    flags = command[command.index("-cpu") + 1].removeprefix("host")
    command = _real_command(emulated, start, **options)
    command[command.index("-cpu") + 1] += f",svm=on{flags}"
    command = [word.replace("microvm,", "microvm,rtc=off,") for word in command]
    if fault == "does not restore" and start == "restored":
        # The saved state then has a part for which this machine has no device.
        command = [word.replace("rtc=on", "rtc=off") for word in command]
    return ["/bin/sh", "-c", 'true <>/dev/kvm && exec "$@"', "sh", *command]


async def call(self, command, **arguments):
    note("qmp.log", command)
    if command == "stop" and computer()["fault"] == "ignores stop":
        return {}
    return await _real_call(self, command, **arguments)


@contextlib.asynccontextmanager
async def frozen(self, **options):
    async with _real_frozen(self, **options):
        if computer()["fault"] == "dies while frozen":
            os.kill(os.getpid(), signal.SIGKILL)
        if computer().get("watches_copies"):
            before = self.cpu_ms()
            await asyncio.sleep(0.5)
            note("copies.log", "still" if self.cpu_ms() - before <= 1 else "moving")
        yield


def main():
    staging.KVM = DEVICE
    real_trials = kvm.KvmTrials
    kvm.KvmTrials = lambda directory, allow_kvm: real_trials(directory, allow_kvm=True)
    kvm.this_computer = this_computer
    qemu.qemu_command = qemu_command
    monitor.Monitor.call = call
    VirtualMachine.frozen = frozen
    templates.TRIAL_TIMEOUT_S = 600
    serve_requests()


if __name__ == "__main__":
    main()
