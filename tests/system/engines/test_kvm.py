"""First contact with KVM, for which emulation stands in. See tests/support/stand_in_kvm.py."""

import functools
import json
import os
import pty
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

import pinfold
from pinfold.admin.home import prepare_home
from pinfold.cli.operator.microvm import set_up_microvm
from tests.support.api import SANDBOXES
from tests.support.fixtures.engines import SMALL
from tests.support.fork_server import ForkServer
from tests.support.no_kvm import is_kvm_out_of_reach
from tests.support.server import TINY, TRY_KVM, Server, eventually, running
from tests.support.users import sh

pytestmark = pytest.mark.container_only("it names its engine")


class Computer:
    """A server on a made-up machine."""

    def __init__(self, server, cache):
        self.server, self.cache = server, cache
        self._traits = {"cache": str(cache), "identity": "one", "is_virtual": False, "fault": None}
        # The real one, for which the cache has templates.
        self.change(boot_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip())

    def change(self, **traits):
        self._traits |= traits
        (self.server.home / "computer.json").write_text(json.dumps(self._traits))

    def reboot(self, **traits):
        self.server.stop()
        self.change(boot_id=os.urandom(8).hex(), **traits)
        self.server.start()

    @property
    def client(self):
        return pinfold.Client(url=self.server.url, token=self.server.token)

    def news(self, name):
        """The lines of one of the stand-in's logs, since the last look."""
        (log := self.server.home / name).touch()
        lines = log.read_text().splitlines()
        log.unlink()
        return lines

    def create(self, **options):
        return pinfold.Sandbox.create(engine="microvm", client=self.client, **SMALL, **options)

    def refusal(self):
        with pytest.raises(pinfold.InvalidRequestError, match="needs KVM") as caught:
            self.create()
        return caught.value.message

    def set_up(self, *, named=True, try_kvm=False):
        with suppress(pinfold.InvalidRequestError):
            set_up_microvm(self.client, named=named, try_kvm=try_kvm, rebuild=False)

    def doctor(self):
        checks = json.loads(self.server.cli("doctor", "--json", check=False).stdout)
        return next(each["finding"] for each in checks if each["name"] == "microvm")


@pytest.fixture(scope="module")
def stand_in():
    with closing(ForkServer("tests.support.stand_in_kvm")) as made:
        yield made


@pytest.fixture
def computer(stand_in, own_cache, monkeypatch):
    # `setup` prepares the default image, which a private server lacks.
    prepare = functools.partial(pinfold.Engines.prepare_microvm, image=TINY)
    monkeypatch.setattr(pinfold.Engines, "prepare_microvm", staticmethod(prepare))
    for name in ("trial.json", "probe.json"):
        (own_cache / name).unlink(missing_ok=True)
    engine = '[engine]\nkvm = false\nemulation = false\ndefault = "microvm"'
    server = Server(f'{engine}\n[images]\ncache = "{own_cache.parent}"')
    prepare_home(server.home)
    server.fork_server = stand_in
    made = Computer(server, own_cache)
    with running(server):
        yield made


@pytest.fixture
def emulating(computer):
    """A machine whose KVM is of no use, and whose server emulates instead."""
    config = computer.server.home / "config.toml"
    config.write_text(config.read_text().replace("emulation = false", ""))
    computer.change(is_virtual=True)
    computer.server.restart()
    return computer


@pytest.mark.skipif(TRY_KVM, reason="KVM was asked for")
def test_no_server_of_the_tests_can_reach_kvm(server):
    device = Path(f"/proc/{server.pid}/root/dev/kvm")
    assert is_kvm_out_of_reach()
    assert not device.exists() or device.samefile(os.devnull)


def test_in_a_virtual_machine_only_an_operator_who_agrees_tries_kvm(computer, monkeypatch, capsys):
    computer.change(is_virtual=True, fault="does not boot")
    assert "KVM has not been tried. This machine is itself a virtual" in computer.refusal()
    assert "KVM has not been tried" in computer.doctor()
    member = pinfold.Client(url=computer.server.url, token=computer.server.token_for("default"))
    with pytest.raises(pinfold.ForbiddenError):
        pinfold.Engines.prepare_microvm(image=TINY, probe=True, accept_risk=True, client=member)
    with pytest.raises(pinfold.InvalidRequestError, match="needs KVM"):
        pinfold.Engines.prepare_microvm(image=TINY, accept_risk=True, client=member)

    computer.set_up()
    assert "add --try-kvm" in capsys.readouterr().err
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b"n\ny\n")
        computer.set_up(named=False)
        computer.set_up()
        assert computer.news("kvm.log") == []
        assert capsys.readouterr().err.count("can take it down. Try KVM now?") == 1
        computer.set_up()
    assert computer.news("kvm.log") == ["cold"]

    computer.reboot()
    # These are QEMU's own words about the stand-in's device.
    assert "failed to initialize kvm" in computer.refusal()
    assert computer.news("kvm.log") == []
    computer.set_up(try_kvm=True)
    assert computer.news("kvm.log") == ["cold"]


def test_on_bare_metal_kvm_is_tried_once_a_boot_unless_a_trial_never_finished(computer):
    computer.change(fault="does not boot")
    assert "A trial boot with KVM failed" in computer.refusal() == computer.refusal()
    assert computer.news("kvm.log") == ["cold"]

    computer.reboot(fault="takes the machine down")
    with pytest.raises(httpx.TransportError):
        computer.server.api.create()
    assert computer.news("kvm.log") == ["cold"]

    computer.reboot(fault="does not boot")
    computer.set_up(named=False)
    assert "may have taken this machine down" in computer.refusal()
    assert "may have taken this machine down" in computer.doctor()
    assert computer.news("kvm.log") == []
    computer.set_up(try_kvm=True)
    assert "A trial boot with KVM failed" in computer.refusal()


def test_where_the_trial_restores_nothing_machines_boot_cold(computer):
    computer.change(fault="does not restore")
    sandbox = computer.create()
    assert computer.news("kvm.log") == ["cold", "to save", "restored", "cold"]
    assert next(iter(sandbox.sessions())).accelerator == "kvm"
    assert "MicroVMs boot cold on this machine" in computer.doctor()

    flags = sh(sandbox, "grep ^flags /proc/cpuinfo").split()
    assert "sse2" in flags
    assert not {"vmx", "svm"} & set(flags)
    assert "rtc" in sh(sandbox, "cat /sys/class/rtc/rtc0/name")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_template_that_stops_restoring_gives_way_to_cold_boots(computer):
    computer.change(is_virtual=True)
    computer.set_up(try_kvm=True)
    assert computer.news("kvm.log")[:3] == ["cold", "to save", "restored"]
    assert computer.doctor().startswith("KVM, ")
    assert "cold" not in computer.doctor()

    # As with a new kernel. The operator's trial still counts, so none is run.
    computer.reboot(fault="does not restore")
    assert sh(computer.create(), "echo fine") == "fine\n"
    assert computer.news("kvm.log") == [*["to save", "restored"] * 2, "cold"]
    assert "boot cold on this machine, which is slower. A template did not" in computer.doctor()

    computer.change(fault="does not boot")
    with pytest.raises(pinfold.UnavailableError, match="failed to initialize kvm"):
        computer.create()
    assert computer.news("kvm.log") == ["cold"]
    assert "The latest microVM did not boot" in computer.doctor()


def test_a_snapshot_pauses_qemu_and_the_next_server_lets_it_go_on(emulating):
    computer, server = emulating, emulating.server
    sandbox = computer.create()
    sh(sandbox, "echo kept > note")
    computer.news("qmp.log")
    snapshot = sandbox.snapshot()
    sh(sandbox, "true")
    assert [each for each in computer.news("qmp.log") if each != "query-status"] == ["stop", "cont"]

    computer.change(fault="dies while frozen")
    [session] = sandbox.sessions()
    with pytest.raises(httpx.TransportError):
        server.api.post(f"{SANDBOXES}/sessions/{session.id}/snapshot", {"stop": False})
    assert "cont" not in computer.news("qmp.log")
    time.sleep(2)  # The machine's clock falls behind by this much.
    computer.change(fault=None)
    began = time.time()
    server.start()
    assert int(sh(sandbox, "echo more >> note; sync; date +%s")) >= int(began)
    assert len(list(sandbox.sessions())) == 1
    copy = pinfold.Sandbox.create(snapshot=snapshot, client=computer.client)
    assert copy.files.read_text("note") == "kept\n"


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("fault", [None, "ignores stop"])
def test_no_process_of_a_machine_with_a_busy_drive_runs_during_a_copy(emulating, fault):
    computer, client = emulating, emulating.client
    drive = pinfold.Drive.get_or_create("data", client=client)
    sandbox = computer.create(mounts={"/d": drive})
    sandbox.start(["sh", "-c", "n=0; while :; do n=$((n + 1)); echo $n >> /d/log; done"])
    eventually(lambda: sh(sandbox, "ls /d"))
    computer.change(fault=fault, watches_copies=True)
    lengths = []
    for _ in range(3):
        sandbox.snapshot()
        mounts = {"/d": pinfold.Mount(drive, read_only=True)}
        options = {"engine": "container", "mounts": mounts, "client": client}
        with pinfold.Sandbox.create(**options, **SMALL) as reader:
            numbers = sh(reader, "cat /d/log").split()
        assert numbers == [str(n + 1) for n in range(len(numbers))]
        lengths.append(len(numbers))
        eventually(lambda: int(sh(sandbox, "wc -l < /d/log")) > lengths[-1])
    assert computer.news("copies.log") == ["still"] * 6
    assert len(list(sandbox.sessions())) == 1
