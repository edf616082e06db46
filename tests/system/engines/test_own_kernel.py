"""What a kernel of its own is for. The programs come from Debian's registry, by apt."""

import pytest

import pinfold
from tests.support.probes import BUILD_32_BIT
from tests.support.server import Server, eventually
from tests.support.users import sh

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PACKAGES = "bindfs bubblewrap busybox-static crun docker-cli docker.io fuse3 iptables mount"
PACKAGES += " nftables podman strace"
RECIPE = """
FROM scratch
COPY busybox /busybox
RUN ["/busybox", "sh", "-c", "echo built > /note"]
ENTRYPOINT ["/busybox"]
"""


@pytest.fixture(scope="module")
def machine(microvm):
    server = Server("[network]")
    try:
        server.cli("setup")
        server.connect()
        sandbox = pinfold.Sandbox.create(
            engine="microvm",
            network=pinfold.NetworkPolicy(presets=["apt"]),
            timeout="45m",
            pausable=True,
            client=pinfold.Client(url=server.url, token=server.token),
        )
        install = f"apt-get update; apt-get install -y --no-install-recommends {PACKAGES}"
        sh(sandbox, install, sudo=True)
        sandbox.files.write("image/Dockerfile", RECIPE)
        sh(sandbox, "cp /usr/bin/busybox image")
        yield sandbox
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


def succeeds(machine, *argv):
    return machine.run(argv, sudo=True).exit_code == 0


def start_docker(machine):
    # dockerd gives a containerd of its own 15 s, which an emulated one can exceed.
    machine.start(["containerd"], sudo=True)
    eventually(lambda: succeeds(machine, "ctr", "version"), within=300)
    machine.start(["dockerd"], sudo=True)
    eventually(lambda: succeeds(machine, "docker", "version"), within=300)


@pytest.mark.parametrize("tool", ["podman", "docker"])
def test_an_image_built_from_scratch_runs_and_does_again_after_a_stop(machine, tool):
    start_daemon = start_docker if tool == "docker" else lambda _: None
    start_daemon(machine)
    sh(machine, f"{tool} build -t mine image", sudo=True)
    sh(machine, f"{tool} run -d -p 8000:80 mine httpd -f -h /", sudo=True)
    fetch = ["curl", "-sm", "20", "127.0.0.1:8000/note"]
    assert eventually(lambda: machine.run(fetch).stdout_text, within=120) == "built\n"
    machine.stop()
    start_daemon(machine)
    assert sh(machine, f"{tool} run --rm mine cat /note", sudo=True) == "built\n"


def test_an_ordinary_user_mounts_a_fuse_filesystem(machine):
    sh(machine, "mkdir real seen; bindfs --no-allow-other real seen; echo through > seen/f")
    assert sh(machine, "findmnt -no FSTYPE seen").startswith("fuse")
    assert machine.files.read_text("seen/f") == "through\n"
    assert sh(machine, "fusermount3 -u seen; ls seen; cat real/f") == "through\n"


def test_a_container_a_fuse_mount_and_a_tracer_carry_on_after_a_pause(machine):
    machine.stop()
    start_docker(machine)
    sh(machine, "docker build -t mine image", sudo=True)
    serve = "cp /note /dev/shm; exec /busybox httpd -f -h /dev/shm"
    serve = f"docker run -d -p 8001:80 mine sh -c '/busybox {serve}'"
    sh(machine, serve, sudo=True)
    fetch = ["curl", "-sm", "20", "127.0.0.1:8001/note"]
    assert eventually(lambda: machine.run(fetch).stdout_text, within=120) == "built\n"
    sh(machine, "mkdir below above; bindfs --no-allow-other below above")
    writer = machine.start("strace -o /dev/null cat > above/log", shell=True, open_stdin=True)
    writer.write_stdin("before\n")
    eventually(lambda: sh(machine, "cat below/log || :") == "before\n", within=120)

    machine.pause()
    assert machine.resume().restore.code == "restored"
    assert machine.run(fetch).stdout_text == "built\n"
    writer.write_stdin("after\n")
    writer.close_stdin()
    assert writer.wait() == 0
    assert sh(machine, "cat below/log") == "before\nafter\n"
    sh(machine, "apt-get update", sudo=True)


def test_it_does_what_a_container_says_that_it_can(machine):
    sh(machine, f"{BUILD_32_BIT} ./old; bwrap --ro-bind / / true; unshare -Ur true")
    script = "mount -t tmpfs none /mnt; ip link add type veth; mknod /mnt/null c 1 3; dmesg"
    sh(machine, script, sudo=True)
