"""What `docker run --privileged` gives a program, made from namespaces.

It has its own processes, mounts and cgroup namespace, no systemd, a /dev without loop devices, and
an overlay for its files. Its first process reaps nothing.
"""

import contextlib
import subprocess
import tempfile
from pathlib import Path

from pinfold.host.cgroups.placement import MOUNT, V2, is_v2, own_cgroups
from tests.support.server import eventually

_SET_UP = r"""
cd "$1"
mkdir dev lower upper work files
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
ln -s /proc/self/fd dev/fd; mkdir dev/pts dev/shm
mount --move dev /dev
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay files
[ ! -d /run/systemd ] || mount -t tmpfs tmpfs /run/systemd
# Mounted again, each hierarchy starts at the container's cgroup.
grep -E '^\S+ /sys/fs/cgroup\S* cgroup2? ' /proc/mounts > hierarchies
[ "$2" = False ] || echo none /sys/fs/cgroup cgroup2 rw > hierarchies
while read -r _ place kind options _; do
    umount --recursive --lazy "$place"; mount -t "$kind" -o "$options" cgroup "$place"
done < hierarchies
echo ready
exec sleep infinity
"""
V2_TOP = MOUNT if is_v2() else MOUNT / "unified"


def joining(cgroup):
    """The words that run a command in a cgroup."""
    return ["sh", "-ec", 'echo 0 > "$0/cgroup.procs"; exec "$@"', cgroup]


@contextlib.contextmanager
def v2_cgroup():
    cgroup = Path(tempfile.mkdtemp(prefix="container-", dir=V2_TOP))
    # This is a runtime's mode. A sandbox's root passes through here to mount its own cgroup.
    cgroup.chmod(0o755)
    try:
        yield cgroup
    finally:
        removal = ["find", cgroup, "-depth", "-type", "d", "-delete"]
        eventually(lambda: not subprocess.run(removal, capture_output=True).returncode)


@contextlib.contextmanager
def privileged_container(directory, *, only_v2=False):
    """Yield a function that runs a command inside, as `docker exec` does, and returns its output.

    The overlay is `files` in `directory`.
    """

    def run(*argv, code=0, env=None):
        enter = ["nsenter", "--target", first]
        argv = [
            *enter,
            "--pid",
            *joining(own_cgroups(first)[V2]),
            *enter,
            "--mount",
            "--cgroup",
            *argv,
        ]
        done = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    with v2_cgroup() as cgroup:
        # As a runtime does, `unshare` itself stays out of the cgroup.
        argv = ["unshare", "--mount", "--pid", "--kill-child", "--mount-proc", *joining(cgroup)]
        argv += ["unshare", "--cgroup", "sh", "-ec", _SET_UP, "sh", directory, str(only_v2)]
        with subprocess.Popen(argv, stdout=subprocess.PIPE) as outer:
            try:
                assert outer.stdout.readline() == b"ready\n"
                first = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
                yield run
            finally:
                outer.kill()
