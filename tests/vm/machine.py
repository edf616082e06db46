"""A Debian machine in QEMU, with systemd, cgroup v2 and no network."""

import contextlib
import re
import secrets
import shlex
import socket
import subprocess
import time
from pathlib import Path

from tests.support.server import eventually
from tests.vm import disks

PYTHON = "/opt/python/venv/bin/python"


class Machine:
    def __init__(self, shell, console):
        self._shell = shell
        self._console = console

    def run(self, script, *, within):
        """The exit code and output of a script, run in a login session of root's."""
        marker = secrets.token_hex(8)
        login = shlex.join(["runuser", "--login", "root", "--command", script])
        # Through a file, which a daemon that is left behind can hold without harm.
        line = f"{login} </dev/null >/run/output 2>&1; s=$?; cat /run/output; echo {marker} $s\n"
        self._shell.sendall(line.encode())
        output, deadline = b"", time.monotonic() + within
        while not (end := re.search(rf"{marker} (\d+)\n".encode(), output)):
            self._shell.settimeout(max(deadline - time.monotonic(), 0.01))
            try:
                received = self._shell.recv(1 << 16)
            except OSError:
                received = b""
            assert received, f"The machine did not answer in {within} s:\n{self._last_words()}"
            output += received
        return int(end[1]), output[: end.start()].decode(errors="replace")

    def await_boot(self):
        # The kernel rewrites its scheduler when the first CPU quota comes and the last goes. QEMU
        # may miss that on the other emulated core, which panics the kernel, so one quota stays.
        code, said = self.run("systemd-run -p CPUQuota=100% sleep infinity", within=600)
        assert code == 0, said

    def reboot(self):
        def boots():
            return self._console.read_bytes().count(b"] Linux version ")

        before = boots()
        self._shell.sendall(b"systemctl reboot\n")
        eventually(lambda: boots() > before, within=600)
        self.await_boot()

    def _last_words(self):
        return self._console.read_text(errors="replace")[-4000:]


@contextlib.contextmanager
def booted(suite, scratch, *more_disks):
    """Emulated even where /dev/kvm opens, since nested guests may hang there."""
    system, console = disks.debian(suite), scratch / "console"
    megahertz = re.search(r"cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[1]
    # An emulated kernel cannot calibrate its clock on a busy host.
    kernel = f"tsc_early_khz={int(float(megahertz) * 1000)} tsc=reliable no_timer_check"
    kernel += " root=/dev/vda rw console=ttyS0 mitigations=off"
    # On a busy host, the usual 90 s for a disk to appear end in emergency mode.
    kernel += " systemd.default_device_timeout_sec=600 systemd.default_timeout_start_sec=600"
    ours, theirs = socket.socketpair()
    argv = ["nice", "-n", "3", "qemu-system-x86_64", "-nodefaults", "-display", "none"]
    argv += ["-device", "pvpanic", "-action", "panic=shutdown"]
    argv += ["-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2G", "-nic", "none"]
    argv += ["-kernel", system / "vmlinuz", "-initrd", system / "initrd.img", "-append", kernel]
    argv += ["-drive", f"file={system / 'disk'},format=raw,if=virtio,snapshot=on"]
    for disk in (disks.python(), disks.checkout(scratch), *more_disks):
        argv += ["-drive", f"file={disk},format=raw,if=virtio,readonly=on"]
    argv += ["-serial", "stdio", "-device", "virtio-rng", "-device", "virtio-serial"]
    argv += ["-chardev", f"socket,id=shell,fd={theirs.fileno()}"]
    argv += ["-device", "virtserialport,chardev=shell,name=shell"]
    with theirs, console.open("wb") as log:
        qemu = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
        )
    try:
        machine = Machine(ours, console)
        machine.await_boot()
        yield machine
    finally:
        qemu.kill()
        qemu.wait()
        ours.close()
