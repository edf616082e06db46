"""These checks say whether a machine can run sandboxes. They change nothing and need no root."""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from pinfold.host.cgroups import placement
from pinfold.host.engines.container.staging import LAUNCHER_PROGRAM
from pinfold.host.guest import GUEST_PROGRAM
from pinfold.host.linux import seccomp
from pinfold.host.linux.process import find_program
from pinfold.host.linux.syscalls import kernel_version
from pinfold.host.storage.drivers import choose_driver
from pinfold.model.errors import PinfoldError, UnavailableError
from pinfold.model.machine.checks import Check
from pinfold.model.machine.storage import DriverSetting
from pinfold.model.units import format_size

_DRIVER_COSTS = {
    "btrfs": "snapshots, forks and drive mounts take milliseconds, and share their data.",
    "directory": "resumes, forks and drive writers copy every file, which takes seconds for each "
    "gigabyte, and a size limit stops the session rather than refusing the write.",
}
_OLDEST_KERNEL = (5, 15)
_MODULES = ("overlay", "veth", "nf_tables", "nft_tproxy", "nft_reject_ipv4")
_NAMESPACE_LIMITS = ("user", "mnt", "pid", "ipc", "uts", "net", "cgroup")
# Ubuntu's AppArmor may let the call through, and then withhold the new namespace's capabilities.
_PROBE = """
import ctypes, os, sys
libc = ctypes.CDLL(None, use_errno=True)
if libc.unshare(0x10000000) or libc.unshare(0x20000):
    sys.exit(os.strerror(ctypes.get_errno()))
"""


def sandbox_checks() -> list[Check]:
    """Run the checks that must all pass before any sandbox can start."""
    return [_kernel(), _user_namespaces(), _cgroups(), _modules(), _seccomp(), _guest()]


def require_sandbox_support() -> None:
    if failed := [check for check in sandbox_checks() if check.fix]:
        raise UnavailableError(" ".join(f"{each.finding} {each.fix}" for each in failed))


def image_checks() -> Iterator[Check]:
    for tool, purpose in (("gpg", "build"), ("skopeo", "pull")):
        if found := find_program(tool):
            yield Check(tool, found)
        else:
            problem = f"{tool} is not installed, so Pinfold cannot {purpose} images."
            yield Check(tool, problem, f"Run `sudo apt-get install {tool}`.")


def storage_checks(home: Path, setting: DriverSetting, reserve_bytes: int) -> Iterator[Check]:
    try:
        choice = choose_driver(home / "volumes", setting)
    except PinfoldError as error:
        yield Check("storage", error.message, "Mend that file.")
        return
    finding = f"{choice.driver}: {_DRIVER_COSTS[choice.driver]} {choice.problem or ''}".strip()
    yield Check("storage", finding, choice.fix, required=choice.driver == "btrfs")
    free = shutil.disk_usage(next(path for path in (home, *home.parents) if path.exists())).free
    fix = f"Free at least {format_size(reserve_bytes)}, or lower storage.reserve in config.toml."
    yield Check("disk", f"{format_size(free)} free", fix if free < reserve_bytes else None)


def _kernel() -> Check:
    release = platform.release()
    if kernel_version() >= _OLDEST_KERNEL:
        return Check("kernel", f"Linux {release}")
    oldest = ".".join(map(str, _OLDEST_KERNEL))
    return Check("kernel", f"Linux {release} is too old.", f"Upgrade to Linux {oldest} or later.")


def _user_namespaces() -> Check:
    name = "user namespaces"
    for kind in _NAMESPACE_LIMITS:
        key = f"user.max_{kind}_namespaces"
        if _sysctl(key) == "0":
            fix = f"Run `sudo sysctl -w {key}=15000`, and keep that in /etc/sysctl.d."
            return Check(name, f"The sysctl {key} is 0, and each sandbox needs one.", fix)
    if os.geteuid():
        # The restrictions on ordinary users do not bind the server.
        return Check(name, "allowed by the sysctls; run as root to try one")
    probe = subprocess.run([sys.executable, "-ISc", _PROBE], capture_output=True, check=False)
    if not probe.returncode:
        return Check(name, "can be made")
    problem = f"A user namespace cannot be made: {probe.stderr.decode(errors='replace').strip()}."
    for key, value, wanted in (
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
    ):
        if _sysctl(key) == value:
            fix = f"Give the server CAP_SYS_ADMIN, or run `sudo sysctl -w {key}={wanted}`."
            return Check(name, f"{problem} The sysctl {key} is {value}.", fix)
    return Check(
        name,
        problem,
        "Run Pinfold outside any container, chroot or AppArmor profile that forbids them, and "
        "raise the host's user.max_user_namespaces.",
    )


def _cgroups() -> Check:
    if missing := placement.missing_controllers():
        return Check(
            "cgroups",
            f"These cgroup controllers are missing: {', '.join(missing)}.",
            "Remove cgroup_disable from the kernel's command line, or delegate them to Pinfold.",
        )
    writable = placement.MOUNT if placement.is_v2() else placement.own_cgroups()["pids"]
    if os.statvfs(writable).f_flag & os.ST_RDONLY:
        fix = "Run Pinfold on the host, or in a privileged container."
        return Check("cgroups", f"{placement.MOUNT} is read-only.", fix)
    return Check("cgroups", "v2" if placement.is_v2() else "v1")


def _modules() -> Check:
    directory = Path("/lib/modules", platform.release())
    lists = [directory / "modules.dep", directory / "modules.builtin"]
    if not all(path.exists() for path in lists):
        return Check("modules", f"not checked, since {directory} does not list them")
    known = "".join(path.read_text() for path in lists)
    if missing := [name for name in _MODULES if f"/{name}.ko" not in known]:
        fix = "Use your distribution's standard kernel, with all of its modules."
        return Check("modules", f"This kernel lacks {', '.join(missing)}.", fix)
    return Check("modules", ", ".join(_MODULES))


def _seccomp() -> Check:
    try:
        seccomp.library()
    except OSError:
        problem = "libseccomp is not installed, and no sandbox starts without it."
        return Check("libseccomp", problem, "Run `sudo apt-get install libseccomp2`.")
    return Check("libseccomp", "installed")


def _guest() -> Check:
    for program in (GUEST_PROGRAM, LAUNCHER_PROGRAM):
        if not program.is_file():
            fix = "Install Pinfold again, on x86-64 or arm64 Linux."
            return Check("guest", f"{program} is missing.", fix)
    return Check("guest", "built")


def _sysctl(key: str) -> str | None:
    try:
        return Path("/proc/sys", *key.split(".")).read_text().strip()
    except OSError:
        return None
