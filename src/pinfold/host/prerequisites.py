"""These checks say whether a machine can run sandboxes. They leave no trace, and need no root."""

import concurrent.futures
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
from pinfold.host.linux import features, seccomp
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.distribution import how_to_get_modules, how_to_install
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import find_program
from pinfold.host.network.wiring import wire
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
_CHANGING_DRIVERS = (
    "Then run `pinfold server restart`. A home that has sandboxes, snapshots or drives keeps its "
    "driver: back it up, and restore it into a new one."
)
_NETWORK_MODULES = ("veth", "nf_tables", "nft_tproxy", "nft_reject_ipv4")
_SELINUX = Path("/sys/fs/selinux")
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
    if missing := features.missing_from_python():
        problem = f"{sys.executable} was built without {', '.join(missing)}."
        fix = "Install Pinfold with your distribution's own Python, 3.11 or later."
        return [Check("python", problem, fix)]
    kernel = _kernel()
    network = [] if kernel.fix else [_network()]  # It would fail for the same reason.
    return [kernel, _user_namespaces(), _cgroups(), *network, _seccomp(), _guest()]


def require_sandbox_support() -> None:
    if failed := [check for check in sandbox_checks() if check.fix]:
        raise UnavailableError(" ".join(f"{each.finding} {each.fix}" for each in failed))


def image_checks() -> Iterator[Check]:
    for tool, purpose in (("gpg", "build"), ("skopeo", "pull")):
        if found := find_program(tool):
            yield Check(tool, found)
        else:
            problem = f"{tool} is not installed, so Pinfold cannot {purpose} images."
            yield Check(tool, problem, how_to_install(tool))


def cgroup_parent_checks(chosen: Path | None) -> Iterator[Check]:
    """Check that a server which is started from here would get a cgroup to put sandboxes in."""
    if placement.is_v2() and not chosen:
        try:
            placement.require_v2_parent()
        except UnavailableError as error:
            yield _from_error("cgroup parent", error)


def selinux_checks() -> Iterator[Check]:
    """Check for the two ways in which SELinux stops Pinfold. It leaves root's programs alone."""
    if _read(_SELINUX / "enforce") != "1":
        return
    context = (_read(Path("/proc/self/attr/current")) or "").rstrip("\0")
    if ":container_t:" in context:
        fix = "Start the container with --privileged, or --security-opt label=disable."
        yield Check("selinux", f"The context {context} may not mount or make cgroups.", fix)
    elif any(Path(sys.prefix).is_relative_to(homes) for homes in ("/home", "/root")):
        problem = f"It keeps systemd from running programs in a home directory, as {sys.prefix} is."
        fix = "For `pinfold setup --service`, install Pinfold under /opt."
        yield Check("selinux", problem, fix, required=False)
    else:
        yield Check("selinux", "enforcing")


def driver_check(home: Path, setting: DriverSetting) -> Check:
    try:
        choice = choose_driver(home / "volumes", setting)
    except PinfoldError as error:
        return _from_error("storage", error)
    finding = f"{choice.driver}: {_DRIVER_COSTS[choice.driver]} {choice.problem or ''}".strip()
    is_kept = choice.recorded and choice.driver == "directory"
    fix = f"{choice.fix} {_CHANGING_DRIVERS}" if is_kept else choice.fix
    return Check("storage", finding, fix, required=choice.driver == "btrfs")


def disk_check(home: Path, reserve_bytes: int) -> Check:
    free = shutil.disk_usage(next(path for path in (home, *home.parents) if path.exists())).free
    fix = f"Free at least {format_size(reserve_bytes)}, or lower storage.reserve in config.toml."
    return Check("disk", f"{format_size(free)} free", fix if free < reserve_bytes else None)


def _from_error(name: str, error: PinfoldError) -> Check:
    """Make a check of an error whose last sentence is the fix."""
    problem, _, fix = error.message.rpartition(". ")
    return Check(name, f"{problem}.", fix)


def _kernel() -> Check:
    kernel = f"Linux {platform.release()}"
    if missing := features.missing_features():
        fix = "Upgrade to Linux 5.15 or later. In a container, have it run privileged."
        return Check("kernel", f"{kernel} does not offer {', '.join(missing)}.", fix)
    if not features.has_filesystem("overlay"):
        return Check("kernel", f"{kernel} has no overlay filesystem.", how_to_get_modules())
    return Check("kernel", kernel)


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


def _network() -> Check:
    missing = [name for name in _NETWORK_MODULES if not features.may_load(name)]
    if os.geteuid():
        if missing and Path("/proc/modules").exists():
            return Check(
                "network", f"This kernel lacks {', '.join(missing)}.", how_to_get_modules()
            )
        return Check("network", "run as root to try a sandbox's")
    try:
        # In a thread, which takes its namespaces with it when it ends.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            thread.submit(_try_wiring).result()
    except PermissionError as error:
        fix = "Run Pinfold on the host, or in a privileged container."
        return Check("network", f"A sandbox's network cannot be made: {error}.", fix)
    except OSError as error:
        needed = ", ".join(missing or _NETWORK_MODULES)
        problem = f"A sandbox's network cannot be made: {error}. It needs the modules {needed}."
        return Check(
            "network", problem, f"{how_to_get_modules()} After a kernel's upgrade, reboot."
        )
    return Check("network", "veth and nftables work")


def _try_wiring() -> None:
    linux.unshare(linux.CLONE_NEWNET)
    with closing_fd(os.open("/proc/thread-self/ns/net", os.O_RDONLY)) as sandbox:
        linux.unshare(linux.CLONE_NEWNET)
        for each in wire(f"/proc/self/fd/{sandbox}"):
            each.close()


def _seccomp() -> Check:
    try:
        seccomp.library()
    except OSError:
        problem = "libseccomp is not installed, and no sandbox starts without it."
        return Check("libseccomp", problem, how_to_install("libseccomp"))
    return Check("libseccomp", "installed")


def _guest() -> Check:
    for program in (GUEST_PROGRAM, LAUNCHER_PROGRAM):
        if not program.is_file():
            fix = "Install Pinfold again, on x86-64 or arm64 Linux."
            return Check("guest", f"{program} is missing.", fix)
    return Check("guest", "built")


def _sysctl(key: str) -> str | None:
    return _read(Path("/proc/sys", *key.split(".")))


def _read(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except OSError:
        return None
