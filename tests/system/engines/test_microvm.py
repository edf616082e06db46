"""What only a virtual machine can do, and what it must not."""

import asyncio
import contextlib
import os
import platform
import re
import resource
import signal
import time
from pathlib import Path

import pytest

import pinfold
from pinfold.host.engines.microvm.toolchain import MAX_DRIVES, QEMU_ID, remove_retired
from tests.support import leftovers
from tests.support.fixtures.engines import SMALL
from tests.support.server import TINY, eventually
from tests.support.users import sh


def ending_of(sandbox):
    eventually(lambda: sandbox.refresh().status == "failed", within=180)
    return next(iter(sandbox.sessions())).stop_reason.message


def process_named(server, name):
    for pid in leftovers.processes(server):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text().startswith(name):
                return pid
    raise AssertionError(f"no {name} is running")


@pytest.fixture
def private(start_server, microvm):
    def start(config=""):
        server = start_server(config)
        server.client = pinfold.Client(url=server.url, token=server.token)
        return server

    return start


def test_the_command_line_shows_the_guests_kernel(cli, microvm):
    done = cli("run", "--engine", "microvm", "--image", TINY, "--", "uname", "-r")
    assert done.stdout.decode().strip() == microvm.versions["kernel"] != platform.release()
    [check] = [each for each in cli.json("doctor") if each["name"] == "microvm"]
    emulated = microvm.accelerator == "emulation"
    assert ("security boundary" in check["finding"]) == emulated == bool(microvm.warning)


def test_clones_of_a_template_differ_and_have_the_time(make):
    script = """cat /etc/machine-id /proc/sys/kernel/random/boot_id
        head -c 16 /dev/urandom | md5sum | cut -c-32"""
    one, other = make(**SMALL), make(**SMALL)
    assert all(
        a != b for a, b in zip(sh(one, script).split(), sh(other, script).split(), strict=True)
    )
    # Both booted at the same moment, as one machine.
    assert sh(one, "dmesg | head -n 150") == sh(other, "dmesg | head -n 150")
    # It was set while the sandbox was being created, so it can lag by no more than that took.
    began = next(iter(one.sessions())).raw["requestedAt"] / 1000
    assert began - 1 <= int(sh(one, "date +%s")) <= time.time() + 1


def test_root_has_a_kernel_of_its_own(make):
    script = """truncate -s 16M disk; mke2fs -F disk >/dev/null
        mkdir m; mount -o loop -t ext4 disk m
        unshare -n ip link add bridge0 type bridge
        : <> /dev/fuse; awk '/m ext4/ { print $1 }' /proc/mounts"""
    assert sh(make(**SMALL), script, sudo=True) == "/dev/loop0\n"


def test_a_session_starts_as_an_init_system_would_leave_it(make):
    sandbox = make(**SMALL)
    sh(sandbox, "mkdir -p /run/libpod; cd /run; touch libpod/alive docker.pid mine", sudo=True)
    sandbox.stop()
    assert sh(sandbox, "find /run -type f; grep -c ' /proc ' /etc/mtab") == "/run/mine\n1\n"


def test_qemu_and_virtiofsd_are_confined(private):
    server = private()
    pinfold.Drive.get_or_create("data", client=server.client)
    pinfold.Sandbox.create(engine="microvm", mounts={"/d": "data"}, client=server.client, **SMALL)
    for name, uid in (("qemu-system", QEMU_ID), ("virtiofsd", 0)):
        own = Path(f"/proc/{process_named(server, name)}")
        status = dict(
            line.split(":\t") for line in (own / "status").read_text().splitlines() if ":\t" in line
        )
        assert set(status["Uid"].split()) == {str(server.id_base + uid)}
        assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
        assert int(status["Seccomp_filters"]) >= 2
        assert name == "virtiofsd" or int(status["CapEff"], 16) == 0
        for kind in ("user", "pid", "mnt", "net", "ipc", "uts"):
            assert os.readlink(own / "ns" / kind) != os.readlink(f"/proc/{server.pid}/ns/{kind}")
        assert "/work/" in (own / "cgroup").read_text()
        assert not (own / "root" / server.home.relative_to("/")).exists()
    qemu = Path(f"/proc/{process_named(server, 'qemu-system')}")
    mounts = [line.split() for line in (qemu / "mounts").read_text().splitlines()]
    writable = {path for _, path, _, options, *_ in mounts if options.startswith("rw")}
    assert {p for p in writable if not p.startswith(("/dev", "/proc", "/sys"))} == {
        "/disk",
        "/drives/0",
    }
    # The host has no filesystem of the guest's mounted.
    assert "root.ext4" not in "".join(
        p.read_text() for p in Path("/sys/block").glob("loop*/loop/backing_file")
    )

    os.kill(process_named(server, "virtiofsd"), signal.SIGKILL)
    [sandbox] = pinfold.Sandbox.list(client=server.client)
    assert "virtiofsd" in ending_of(sandbox)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo c > /proc/sysrq-trigger", "its kernel panicked (sysrq triggered crash)"),
        ("poweroff -f", "it shut itself down"),
    ],
)
@pytest.mark.slow
def test_a_guest_that_dies_says_why_and_keeps_what_it_had_synced(make, script, cause):
    sandbox, neighbour = make(**SMALL), make(engine="container")
    sandbox.files.write("note", "kept")
    sandbox.start(["sh", "-c", f"read line; {script}"], sudo=True, open_stdin=True).close_stdin()
    assert cause in ending_of(sandbox)
    assert sandbox.files.read_text("note") == "kept"
    assert sh(neighbour, "echo fine") == "fine\n"


@pytest.mark.slow
def test_a_guest_that_hangs_or_loses_qemu_ends_with_a_cause(private):
    server = private('[engine]\nmicrovm_patience = "6s"')
    sandbox = pinfold.Sandbox.create(engine="microvm", client=server.client, **SMALL)
    os.kill(process_named(server, "qemu-system"), signal.SIGSTOP)
    assert "did not answer for 6 s" in ending_of(sandbox)
    sandbox.resume()
    os.kill(process_named(server, "qemu-system"), signal.SIGKILL)
    assert "QEMU ended" in ending_of(sandbox)

    sandbox.resume()
    # It starts first, since a command would resume a sandbox that an earlier write had ended.
    sandbox.start(["sh", "-c", "while sleep 1; do echo lost > note; sync; done"])
    resource.prlimit(process_named(server, "qemu-system"), resource.RLIMIT_FSIZE, (1, 1))
    assert "could not write its disk (File too large)" in ending_of(sandbox)

    sandbox.resume()
    server.kill()
    os.kill(process_named(server, "qemu-system"), signal.SIGSTOP)
    server.start()
    assert sandbox.refresh().status == "failed"
    # The wait for an answer has left none for its disk.
    assert re.findall(r"did not answer in (\d+) s", server.log()) == ["6", "0"]
    sandbox.delete()
    leftovers.assert_none(server)


@pytest.mark.slow
def test_the_most_drives_hold_many_files_and_outlive_the_server(private):
    server = private()
    client, names = server.client, [f"d{number}" for number in range(MAX_DRIVES)]
    mounts = {f"/{name}": pinfold.Drive.get_or_create(name, client=client) for name in names}
    with pinfold.Sandbox.create(mounts={"/d0": "d0"}, client=client, **SMALL) as filler:
        sh(filler, "cd /d0; seq 3000 | xargs touch")
    # virtiofsd gets no more descriptors than the server has, and these are fewer than the files.
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (2048, 2048))
    sandbox = pinfold.Sandbox.create(engine="microvm", mounts=mounts, client=client, **SMALL)
    assert sh(sandbox, "find /d0 -size 0 -type f | wc -l") == "3000\n"

    write = "for d in /d?; do echo $d >> $d/log; done"
    sh(sandbox, write)
    server.kill()
    server.start()
    sh(sandbox, write)

    # A reader needs nothing of the writer's kernel, which here has ended its part for good.
    os.kill(process_named(server, "qemu-system"), signal.SIGSTOP)
    frozen = {path: pinfold.Mount(drive, read_only=True) for path, drive in mounts.items()}
    with pinfold.Sandbox.create(mounts=frozen, client=client, **SMALL) as reader:
        assert sh(reader, "cat /d?/log").split() == sorted([*mounts, *mounts])
    os.kill(process_named(server, "qemu-system"), signal.SIGCONT)
    sandbox.delete()
    leftovers.assert_none(server)


@pytest.mark.slow
def test_a_damaged_template_is_replaced_and_an_old_toolchain_outlasts_its_machines(
    own_cache, private
):
    server = private(f'[images]\ncache = "{own_cache.parent}"')
    pinfold.Sandbox.create(engine="microvm", client=server.client, **SMALL).delete()
    for state in own_cache.glob("template-*/state"):
        state.unlink()
        state.write_text("damaged")
    sandbox = pinfold.Sandbox.create(engine="microvm", client=server.client, **SMALL)

    # As a rebuild leaves it.
    [root] = own_cache.glob("root-*")
    retired = root.rename(own_cache / f"retired-{root.name}")
    asyncio.run(remove_retired(own_cache))
    server.restart()
    assert sh(sandbox, "echo fine") == "fine\n"
    assert len(list(sandbox.sessions())) == 1
    sandbox.delete()
    leftovers.assert_none(server)
    asyncio.run(remove_retired(own_cache))
    assert not retired.exists()


def test_a_guest_that_sends_nonsense_ends_alone(make):
    # Root in there can take the socket of its own first process, and write to it.
    program = """
import ctypes, os
libc, first = ctypes.CDLL(None), os.pidfd_open(1)
for fd in map(int, os.listdir("/proc/1/fd")):
    if fd > 3 and os.readlink(f"/proc/1/fd/{fd}").startswith("socket"):
        os.write(libc.syscall(438, first, fd, 0), b"\\xff" * 4096)
"""
    sandbox, neighbour = make(**SMALL | {"image": "default"}), make(**SMALL)
    with contextlib.suppress(pinfold.SandboxStoppedError):
        sandbox.start(["python", "-ISc", program], sudo=True)
    assert "its first process sent a frame of" in ending_of(sandbox)
    assert sh(neighbour, "echo fine") == "fine\n"


@pytest.mark.slow
def test_a_stop_that_a_dead_server_began_still_writes_the_disk(private):
    server = private()
    sandbox = pinfold.Sandbox.create(engine="microvm", client=server.client, **SMALL)
    sh(sandbox, "sysctl -w vm.dirty_writeback_centisecs=0; echo unsynced > note", sudo=True)
    server.kill()
    ending = '{"reason": {"code": "stopped", "message": ""}, "snapshot": "automatic"}'
    leftovers.change(server.home, f"UPDATE sessions SET status = 'stopping', ending = '{ending}'")
    server.start()
    assert sandbox.files.read_text("note") == "unsynced\n"


def test_what_cannot_cross_engines_is_refused(make):
    machine, container = make(**SMALL), make(engine="container")
    of_machine, of_container = machine.snapshot(), container.snapshot()
    for call in (
        lambda: make(snapshot=of_container),
        lambda: make(snapshot=of_machine, engine="container"),
        lambda: container.rollback(of_machine),
    ):
        with pytest.raises(pinfold.InvalidRequestError, match="Move the files on a drive"):
            call()
    for call in (lambda: machine.update(disk="64M"), lambda: machine.fork(disk="64M")):
        with pytest.raises(pinfold.InvalidRequestError, match="cannot shrink"):
            call()
    of_machine.delete()
    of_container.delete()


def test_a_project_can_be_held_to_microvms(private):
    server = private()
    earlier = pinfold.Sandbox.create("earlier", client=server.client, **SMALL)
    earlier.stop()
    server.configure('[engine.projects.default]\nallowed = ["microvm"]')
    server.restart()
    assert [(e.name, e.default) for e in pinfold.Engines.list(client=server.client)] == [
        ("microvm", True)
    ]
    assert pinfold.Sandbox.create(client=server.client, **SMALL).info.engine == "microvm"
    for call in (
        lambda: pinfold.Sandbox.create(engine="container", client=server.client, **SMALL),
        earlier.resume,
        earlier.fork,
    ):
        with pytest.raises(pinfold.InvalidRequestError, match="may use only microvm"):
            call()
    other = server.api_for("other")
    assert [each["default"] for each in other.get("/pinfold/v1/engines")["engines"]] == [
        True,
        False,
    ]


def test_an_operator_can_keep_kvm_untouched(private):
    server = private("[engine]\nkvm = false")
    steps = []
    report = pinfold.Engines.prepare_microvm(
        image=TINY, probe=True, progress=steps.append, client=server.client
    )
    assert report.accelerator == "emulation"
    assert "engine.kvm is false" in report.warning
    assert "KVM" not in str(steps)


def test_an_operator_can_forbid_emulation(private, microvm):
    server = private("[engine]\nemulation = false")
    try:
        sandbox = pinfold.Sandbox.create(engine="microvm", client=server.client, **SMALL)
        outcome = next(iter(sandbox.sessions())).accelerator
    except pinfold.InvalidRequestError as refusal:
        outcome = refusal.code
    assert outcome == ("kvm" if microvm.accelerator == "kvm" else "engine_unavailable")
