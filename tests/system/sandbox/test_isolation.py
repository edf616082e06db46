"""What root inside a sandbox cannot do."""

import os
import re
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support import leftovers
from tests.support.api import refusal, tar_of

# Prints the errno name for one system call, or "ok".
_CALL = """
import ctypes, errno, os, sys
libc = ctypes.CDLL(None, use_errno=True)
ARM = os.uname().machine == "aarch64"
def call(number, *arguments):
    words = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    return libc.syscall(number, *words)
result = eval(sys.argv[1])
print("ok" if result >= 0 else errno.errorcode[ctypes.get_errno()])
"""


@pytest.fixture(scope="module")
def shared(server):
    box = server.api.create(image="default", persistent=False)
    yield box
    box.delete()


@pytest.fixture
def as_root(shared):
    return lambda script: shared.run("bash", "-c", script, sudo=True)


def attempt(box, expression):
    ran = box.run("python", "-c", _CALL, expression, sudo=True)
    assert ran.code == 0, ran
    return ran.stdout.strip()


def test_host_files_are_out_of_sight(server, as_root, tmp_path):
    (marker := tmp_path / "host-only-marker").write_text("secret")
    for path in (marker, server.home, f"/proc/1/root/../..{marker}", f"/../..{marker}"):
        assert as_root(f"ls {path}").code
    assert as_root("find / -name host-only-marker -not -path '/proc/*' 2>/dev/null").stdout == ""
    assert str(server.home) not in as_root("cat /proc/self/mountinfo").stdout


@pytest.mark.container_only("a microVM's leases are its own kernel's")
def test_no_file_can_be_leased_but_the_rest_of_fcntl_works(shared):
    def fcntl(command, argument):
        file = "os.open('/tmp/leased', os.O_CREAT)"
        return attempt(shared, f"call(25 if ARM else 72, {file}, {command}, {argument})")

    set_lease, get_lease, duplicate, get_flags = 1024, 1025, 1030, 3
    assert [fcntl(set_lease | high, 1) for high in (0, 1 << 32)] == ["ENOSYS"] * 2
    assert [fcntl(each, 0) for each in (get_lease, duplicate, get_flags)] == ["ok"] * 3


def test_a_chroot_escape_ends_at_the_sandboxes_own_root(shared):
    escape = (
        "import os; os.chroot('/tmp'); os.chdir('../' * 30); os.chroot('.'); print(os.listdir())"
    )
    assert "vercel" in shared.run("python", "-c", escape, sudo=True).stdout


@pytest.mark.container_only("a microVM's processes are not the host's")
def test_root_is_an_unprivileged_uid_of_the_host(server, shared):
    shared.start("sleep", "31337", sudo=True)
    found = subprocess.run(["pgrep", "-xf", "sleep 31337"], capture_output=True, check=True)
    owner = Path(f"/proc/{int(found.stdout)}").stat().st_uid
    assert owner == int((server.home / "id-range").read_text()) > 65536


@pytest.mark.parametrize("kind", ["user", "pid", "mnt", "ipc", "uts", "cgroup", "net"])
@pytest.mark.container_only("a microVM numbers its own namespaces")
def test_every_namespace_is_its_own(shared, box, kind):
    path = f"/proc/self/ns/{kind}"
    seen = {each.sh(f"readlink {path}").strip() for each in (shared, box)}
    assert len(seen | {os.readlink(path)}) == 3


def test_host_and_neighbour_processes_are_invisible(create):
    mine, neighbour = create(), create()
    neighbour.start("sleep", "99")
    assert sorted(mine.run("ps", "-o", "comm", sudo=True).stdout.split()) == [
        "COMMAND",
        "pinfold-guest",
        "ps",
    ]
    mine.run("kill", "-9", "-1", sudo=True)
    assert "sleep" in neighbour.sh("ps -o comm")


def test_a_neighbours_files_are_its_own(create):
    mine, neighbour = create(), create()
    neighbour.sh("echo x > /tmp/f; echo x > /dev/shm/f; echo x > /etc/passwd", sudo=True)
    assert mine.sh("ls /tmp /dev/shm | grep -c f$ || true; grep -c app /etc/passwd") == "0\n1\n"


@pytest.mark.parametrize("path", ["fd", "fd/3", "fd/4/", "mem", "environ", "maps", "root/", "cwd/"])
@pytest.mark.container_only("a microVM's root owns its kernel")
def test_the_guests_descriptors_and_memory_are_closed(as_root, path):
    ran = as_root(f"ls -L /proc/1/{path} > /dev/null && head -c 1 /proc/1/{path}")
    assert (ran.stdout, "Permission denied" in ran.stderr) == ("", True)


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_the_guest_cannot_be_traced_killed_or_replaced(shared, as_root):
    assert attempt(shared, "libc.ptrace(16, 1, 0, 0)") == "EPERM"
    assert attempt(shared, "call(438, os.pidfd_open(1), 3, 0)") == "ENOSYS"  # pidfd_getfd
    as_root("kill -KILL 1; kill -STOP 1; kill -TERM 1")
    assert as_root("echo > /dev/pinfold-guest || rm /dev/pinfold-guest").code
    assert shared.sh("echo alive") == "alive\n"


@pytest.mark.parametrize("sudo", [False, True])
@pytest.mark.container_only("a microVM's pages are all its own")
def test_the_pipe_of_an_upload_cannot_be_opened(box, sudo):
    """It holds pages of the server's, which a process could keep outside its memory limit."""
    script = """
        until pid=$(grep -la 'pinfold-gues[t].unpack' /proc/*/cmdline); do sleep .02; done
        : < ${pid%/*}/fd/0
    """
    archive, attempts = tar_of({"file": os.urandom(2 << 20)}), []

    def body():
        yield archive[: 1 << 20]
        attempts.append(box.run("sh", "-c", script, sudo=sudo))
        yield archive[1 << 20 :]

    box.upload(body(), sudo=sudo)
    assert "Permission denied" in attempts[0].stderr


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_the_guests_channel_cannot_be_reached(as_root):
    assert as_root("tail -n +2 /proc/net/unix; find / -type s 2>/dev/null").stdout == ""
    assert as_root("ls /proc/self/fd").stdout.split() == ["0", "1", "2", "3"]


def test_the_api_cannot_be_reached(server, as_root):
    ran = as_root(f"echo > /dev/tcp/127.0.0.1/{urlsplit(server.url).port}")
    assert "refused" in ran.stderr


@pytest.mark.container_only("a microVM's devices are its own")
def test_only_harmless_devices_exist_and_none_can_be_made(shared, as_root):
    others = "-not -type d -not -type l -not '(' -type f -path '/dev/pinfold/*' ')'"
    devices = as_root(f"find /dev -xdev {others} -printf '%f\\n'").stdout.split()
    assert sorted(devices) == ["full", "null", "pinfold-guest", "random", "tty", "urandom", "zero"]
    for directory in ("/tmp", "/dev", "/dev/shm"):
        # /dev/kmsg's numbers: reading it would show the host's log, and change nothing.
        assert "not permitted" in as_root(f"mknod {directory}/device c 1 11").stderr


@pytest.mark.container_only("a microVM's devices are its own")
def test_its_cgroup_refuses_other_devices_even_to_the_hosts_root(server, create):
    session = create().session["id"]
    places = [each for each in leftovers.cgroups(server.home) if each.name == session]
    (place,) = [each for each in places if len(places) == 1 or (each / "devices.list").exists()]
    members = place / ("guest/cgroup.procs" if len(places) == 1 else "cgroup.procs")
    # Each is opened and closed again, which changes nothing.
    script = 'echo $$ > "$0"; for d in zero kmsg loop-control; do (: < /dev/$d) && echo $d; done'
    tried = subprocess.run(["sh", "-c", script, members], capture_output=True, text=True)
    assert (tried.stdout, tried.stderr.count("not permitted")) == ("zero\n", 2)


@pytest.mark.container_only("a microVM's guest has no filter")
def test_the_cookie_for_clone3_is_each_guests_own_secret(server, shared, box):
    def cookie_of(sandbox):
        pid = next(
            pid
            for pid in leftovers.processes(server)
            if sandbox.session["id"] in Path(f"/proc/{pid}/cgroup").read_text()
            and Path(f"/proc/{pid}/environ").read_bytes().startswith(b"PINFOLD_COOKIE=")
        )
        return int(Path(f"/proc/{pid}/environ").read_text().strip("\0").partition("=")[2])

    own, others = cookie_of(shared), cookie_of(box)
    tries = [f"call(435, None, 0, 0, 0, 0, {each})" for each in (own, others, 0xC00C1E01C00C1E00)]
    assert [attempt(shared, each) for each in tries] == ["EINVAL", "ENOSYS", "ENOSYS"]
    assert str(own) not in shared.sh("env; cat /proc/*/cmdline /proc/*/environ || :", sudo=True)


@pytest.mark.container_only("a microVM's guest is not the host's child")
def test_the_guest_inherits_nothing_that_leads_to_the_host(server, create):
    session = create().session["id"]
    (pid,) = [
        pid
        for pid in leftovers.processes(server)
        if session in Path(f"/proc/{pid}/cgroup").read_text()
    ]
    held = {os.readlink(fd).partition(":")[0] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    # The cgroups are detached mounts, each of which is its own root. With a company CA, the guest
    # also watches the sandbox's own /tmp for JVMs.
    assert held - {"/tmp"} == {"/dev/null", "/", "socket", "anon_inode"}
    assert os.readlink(f"/proc/{pid}/cwd") == "/"


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_what_tells_of_the_host_is_masked(as_root):
    files = "/proc/cmdline /proc/interrupts /proc/kallsyms /proc/timer_list"
    assert as_root(f"cat {files}; ls /sys/firmware; ls /sys/devices/virtual/block").stdout == ""


@pytest.mark.container_only("a microVM's limits are its own kernel's")
def test_it_has_few_pending_signals_and_is_the_first_to_be_killed(as_root):
    signals, score = map(int, as_root("ulimit -Hi; cat /proc/self/oom_score_adj").stdout.split())
    assert (signals <= 8192, score) == (True, 500)


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_root_lacks_the_dangerous_capabilities(as_root):
    dangerous = {"NET_ADMIN": 12, "NET_RAW": 13, "SYS_MODULE": 16, "SYS_PTRACE": 19}
    dangerous |= {"SYS_ADMIN": 21, "SYS_RESOURCE": 24, "MKNOD": 27, "DAC_READ_SEARCH": 2}
    for process in ("self", "1"):
        sets = as_root(f"grep -E '^Cap(Bnd|Prm)' /proc/{process}/status").stdout.split()[1::2]
        held = int(sets[0], 16) | int(sets[1], 16)
        assert [name for name, bit in dangerous.items() if held >> bit & 1] == []


@pytest.mark.parametrize(
    ("expression", "errno"),
    [
        ("libc.unshare(0x10000000)", "EPERM"),
        ("call(220 if ARM else 56, 0x10000011, 0, 0, 0, 0)", "EPERM"),  # clone(CLONE_NEWUSER)
        ("call(435, None, 0, 0, 0, 0, 0)", "ENOSYS"),  # clone3
        ("libc.mount(b'x', b'/mnt', b'tmpfs', 0, None)", "EPERM"),
        ("call(430, b'tmpfs', 0)", "ENOSYS"),  # fsopen
        ("call(425, 1, None)", "ENOSYS"),  # io_uring_setup
        ("call(219 if ARM else 250, 0, -3, 0)", "ENOSYS"),  # keyctl
        ("call(282 if ARM else 323, 1)", "ENOSYS"),  # userfaultfd
        ("libc.socket(40, 1, 0)", "ENOSYS"),  # vsock, which no namespace confines
        ("libc.socket(38, 5, 0)", "ENOSYS"),  # the kernel's ciphers
        ("libc.ioctl(os.open('/', 0), 0x5000940E, None)", "ENOSYS"),  # a btrfs subvolume
        ("call(29 if ARM else 16, os.open('/', 0), 0x15000940E, None)", "ENOSYS"),
        ("libc.sethostname(b'x', 1)", "EPERM"),
        ("libc.socket(2, 1, 0)", "ok"),
        ("libc.unshare(0x200)", "ok"),
    ],
)
@pytest.mark.container_only("a microVM's system calls go to its own kernel")
def test_system_calls_are_filtered(shared, expression, errno):
    assert attempt(shared, expression) == errno


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_limits_and_kernel_settings_cannot_be_changed(as_root):
    # Opened for writing, with nothing written, so that a missing guard would change nothing.
    paths = "/proc/sysrq-trigger /proc/sys/kernel/core_pattern /proc/sys/user/max_user_namespaces"
    paths += " $(find /sys/fs/cgroup -name 'pids.max' -o -name 'cgroup.procs' -o -name tasks)"
    assert as_root(f"for p in {paths}; do (: >> $p) 2>/dev/null && echo $p; done").stdout == ""
    caps = as_root("cat /proc/sys/user/max_{user_namespaces,inotify_instances}")
    assert caps.stdout.split() == ["0", "32"]


@pytest.mark.container_only("a microVM's root owns its kernel")
def test_the_kernels_settings_are_mounted_read_only_and_no_mount_follows_the_hosts(as_root):
    lines = as_root("cat /proc/self/mountinfo").stdout.splitlines()
    options = {fields[4]: fields[5].split(",") for fields in map(str.split, lines)}
    guarded = ["/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/fs", "/sys"]
    guarded = [*filter(os.path.exists, guarded), "/sys/fs/cgroup", "/dev/pinfold-guest"]
    assert [path for path in guarded if "ro" not in options[path]] == []
    assert [line for line in lines if re.search(" (master|shared):", line)] == []


@pytest.mark.container_only("a microVM's allowances are its own kernel's")
def test_its_share_of_the_machines_allowances_is_bounded(as_root):
    assert re.search(r"core file size +1 +1 ", as_root("cat /proc/self/limits").stdout)
    assert "max=256" in as_root("grep devpts /proc/self/mounts").stdout
    assert as_root("cat /proc/sys/user/max_inotify_watches").stdout == "65536\n"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only x86-64 has the x32 ABI")
@pytest.mark.container_only("a microVM's system calls go to its own kernel")
def test_a_call_of_another_abi_kills_the_process(shared):
    getpid = 0x40000000 + 39
    assert shared.run("python", "-c", _CALL, f"call({getpid})").code == 128 + signal.SIGSYS


@pytest.mark.container_only("a microVM's guest is not the host's child")
def test_the_servers_groups_stay_outside(start_server):
    server = start_server()
    server.stop()
    server.cli("server", "start", extra_groups=[4242])
    status = server.connect().api.create().sh("cat /proc/1/status", sudo=True)
    assert re.search(r"Groups:(.*)", status)[1].split() == []


def test_a_symlink_cannot_steer_a_file_call_onto_the_host(server, create, tmp_path):
    (secret := tmp_path / "secret").write_text("host")
    box = create()
    targets = [tmp_path, f"../../../../..{tmp_path}", f"/proc/1/root{tmp_path}"]
    targets += [f"/proc/self/fd/{fd}/../../../../../..{tmp_path}" for fd in (3, 4, 5)]
    targets += [f"/proc/{server.pid}/root{tmp_path}"]
    for number, target in enumerate(targets):
        box.sh(f"ln -s {target} link{number}; ln -s {target}/secret file{number}")
        for error in (
            refusal(box.read, f"link{number}/secret", sudo=True),
            refusal(box.read, f"file{number}", sudo=True),
            refusal(
                box.upload, tar_of({f"link{number}/new": b"x", f"file{number}": b"x"}), sudo=True
            ),
            refusal(box.write, f"file{number}", b"x", sudo=True),
            refusal(box.fs, "list", f"link{number}", sudo=True),
            refusal(box.fs, "mkdir", f"link{number}/made", sudo=True),
            refusal(box.fs, "remove", f"link{number}/secret", sudo=True),
        ):
            assert error.status in (400, 404)
    assert (os.listdir(tmp_path), secret.read_text()) == (["secret"], "host")


def test_host_users_cannot_enter_what_sandboxes_wrote(server, shared):
    private = ["catalog", "keys", "images", "volumes", "output", "run", "logs", "tokens/0"]
    for name in private:
        probe = subprocess.run(["test", "-r", name, "-o", "-x", name], cwd=server.home, user=65534)
        assert (probe.returncode, (server.home / name).exists()) == (1, True), name


def test_sandboxes_leave_no_mount_on_the_host(server, shared):
    assert "pinfold" not in Path("/proc/self/mounts").read_text()
    assert "overlay /run/pinfold" not in Path(f"/proc/{server.pid}/mounts").read_text()
