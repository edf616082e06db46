"""What is decided about KVM without running it."""

import asyncio
import json
import os

import pytest

from pinfold.host.engines.container import staging
from pinfold.host.engines.microvm import kvm, qemu
from pinfold.host.engines.microvm.monitor import Monitor
from pinfold.host.engines.microvm.toolchain import MAX_DRIVES
from pinfold.model.machine.execution import Output, Stream

pytestmark = pytest.mark.anyio

PASSED = kvm.Verdict()


@pytest.fixture
def boot(tmp_path, monkeypatch):
    """Start a server on a made-up virtual machine, and give its trials."""
    monkeypatch.setattr(staging, "KVM", tmp_path)

    def start(boot_id, identity="one", *, allow_kvm=True):
        monkeypatch.setattr(kvm, "this_computer", lambda: kvm.Computer(identity, boot_id, True))
        return kvm.KvmTrials(tmp_path, allow_kvm=allow_kvm)

    return start


async def passing():
    return PASSED


async def test_an_operators_trial_holds_for_that_computer_alone(boot):
    await boot("first").run("root-a", passing)
    assert boot("second").verdict("root-b") == PASSED
    assert "not been tried" in boot("third", "a clone").verdict("root-a").why_emulated
    forbidden = boot("first", allow_kvm=False)
    assert "engine.kvm" in forbidden.verdict("root-a", again=True, consent=True).why_emulated
    assert forbidden.risk() is None


async def test_a_trial_that_is_cancelled_does_not_count_as_a_crash(boot):
    async def cancelled():
        assert trials.is_unfinished()
        raise asyncio.CancelledError

    trials = boot("first")
    for _ in ("untried", "passed"):
        before = trials.verdict("root-a")
        with pytest.raises(asyncio.CancelledError):
            await trials.run("root-a", cancelled)
        assert trials.verdict("root-a") == before
        await trials.run("root-a", passing)


@pytest.mark.parametrize(
    ("boot_id", "why_emulated", "counts"),
    [("now", None, True), ("earlier", None, False), ("now", "A trial boot failed.", False)],
)
def test_only_a_pass_of_the_release_since_the_boot_counts(
    boot, tmp_path, boot_id, why_emulated, counts
):
    stored = {"basis": f"root-a {boot_id}", "why_emulated": why_emulated, "counter_khz": 2445412}
    (tmp_path / "probe.json").write_text(json.dumps(stored))
    boot("now")
    assert boot("later").verdict("root-a").accelerator == ("kvm" if counts else "emulation")
    # A server of the release that shares the cache would otherwise try again.
    assert json.loads((tmp_path / "probe.json").read_text()) == stored


def test_a_damaged_record_is_no_licence_to_try(boot, tmp_path):
    (tmp_path / "trial.json").write_text("{")
    assert "did not finish" in boot("now").verdict("root-a", again=True).why_emulated


@pytest.mark.parametrize(
    ("flags", "vendor", "is_virtual"),
    [
        ("flags\t\t: fpu vmx", "Dell Inc.", False),
        ("flags\t\t: fpu vmx hypervisor lahf_lm", "Google", True),
        ("flags\t\t: fpu svm", "QEMU", True),
        ("", "Dell Inc.", True),
    ],
)
def test_a_virtual_machine_is_recognised(tmp_path, flags, vendor, is_virtual):
    files = {"proc/cpuinfo": f"processor\t: 0\n{flags}\n", "sys/class/dmi/id/sys_vendor": vendor}
    for name, text in files.items():
        os.makedirs((tmp_path / name).parent)
        (tmp_path / name).write_text(text)
    assert kvm.this_computer(tmp_path).is_virtual == is_virtual


def test_no_virtio_device_shares_an_interrupt_route_with_a_legacy_one():
    """Under KVM, QEMU gives pins of the same number on its two interrupt controllers one route.

    Virtio devices count down from pin 23 of the second, and the others use up to 9 of the first.
    """
    command = qemu.qemu_command(qemu.Hardware("kvm", 0, 1, 256), "cold", drives=MAX_DRIVES)
    assert (
        0
        < sum(word.partition(",")[0].endswith("-device") for word in command if word[0] != "-")
        <= 14
    )


class ScriptedQemu:
    """Stops once, and then reports `status`. Emulation cannot fail as KVM does."""

    def __init__(self, status):
        self.status, self.said, self.answered = status, asyncio.Queue(), asyncio.Event()
        self.said.put_nowait({"event": "STOP"})

    async def write(self, line):
        self.said.put_nowait({"id": json.loads(line)["id"], "return": {"status": self.status}})
        self.answered.set()

    async def events(self):
        while message := await self.said.get():
            yield Output(Stream.STDOUT, json.dumps(message).encode() + b"\n", 0)


@pytest.mark.parametrize(
    ("status", "ending"), [("internal-error", "KVM could not"), ("paused", "QEMU's container")]
)
async def test_a_fault_of_kvm_ends_a_machine_and_a_pause_does_not(status, ending):
    monitor = Monitor(process := ScriptedQemu(status))
    ended = asyncio.create_task(monitor.ended())
    await process.answered.wait()
    for _ in range(3):
        await monitor.call("query-status")
    process.said.put_nowait(None)
    assert ending in await ended
    monitor.close()
