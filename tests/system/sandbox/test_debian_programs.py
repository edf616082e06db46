"""Programs from Debian's registry behave as on any machine, or are told why they cannot."""

import pytest

from tests.support.server import Server, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.container_only("it is slow")]

PACKAGES = "bindfs chromium docker-cli docker.io fuse3 iptables mount podman postgresql zsh"
PATH = "/opt/tools:/usr/sbin:/usr/bin"
CHROMIUM = (
    "chromium --headless --disable-gpu --disable-background-networking --dump-dom about:blank"
)


@pytest.fixture(scope="module")
def debian(server):
    own = Server("[network]")
    try:
        own.cli("setup")
        policy = {"presets": ["apt"]}
        box = own.connect().api.create(
            image="default", networkPolicy=policy, env={"PATH": PATH}, timeout=1_800_000
        )
        install = f"apt-get update; apt-get install -y --no-install-recommends {PACKAGES}"
        assert box.finish(box.start("sh", "-ec", install, sudo=True)).code == 0
        yield box
    finally:
        log = own.remove()
    assert "Traceback" not in log, log


def test_postgresql_makes_a_cluster_and_logs_to_stderr(debian):
    assert "shmctl" not in debian.sh("/usr/lib/postgresql/*/bin/initdb -A trust /tmp/db 2>&1")
    debian.sh("sudo service postgresql start")
    ran = debian.run("sudo", "-u", "postgres", "psql", "-Ato", "/dev/stderr", "-c", "select 42")
    assert ran.stderr == "42\n"


def test_the_shells_of_zsh_and_tmux_keep_the_path(debian):
    assert debian.run("zsh", "-lc", "echo $PATH").stdout.startswith(PATH)
    debian.sh("tmux new -d; tmux send-keys 'echo $PATH > /tmp/path; exit' Enter")
    assert eventually(lambda: debian.run("cat", "/tmp/path").stdout).startswith(PATH)


@pytest.mark.parametrize(
    ("script", "what"),
    [
        (CHROMIUM, "--no-sandbox"),
        ("sudo dockerd", "Docker"),
        ("docker ps", "Docker"),
        ("podman info", "Podman"),
        ("sudo mount --bind /tmp /mnt", "mount"),
        ("mkdir -p /tmp/seen; bindfs --no-allow-other /etc /tmp/seen", "FUSE"),
        ("sudo iptables -L", "network"),
    ],
)
def test_what_a_container_refuses_is_explained(debian, script, what):
    assert what in debian.run("sh", "-c", script).command["exitReason"]["message"]
