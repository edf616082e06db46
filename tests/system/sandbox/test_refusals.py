"""A command that fails at what a container refuses is told so, and that a microVM can do it."""

import platform
import shutil
from pathlib import Path

import pytest

import pinfold
from pinfold.model.protocol.screens import LOGIN_SHELL
from tests.support.probes import BUILD_32_BIT

pytestmark = pytest.mark.container_only("tests/system/engines has what a microVM runs")


@pytest.fixture(scope="module")
def default(server):
    box = server.api.create(image="default", persistent=False)
    for name in ("bwrap", "busybox"):
        box.write(f"/usr/local/bin/{name}", Path(shutil.which(name)).read_bytes(), mode=0o755)
    yield box
    box.delete()


@pytest.mark.parametrize(
    ("script", "what"),
    [
        ("bwrap --ro-bind / / true", "namespaces"),
        ("sudo bwrap --ro-bind / / true 2>&1", "namespaces"),
        ("printf 'all:\\n\\tunshare -Ur true' | make -sf -", "namespaces"),
        ("python -c 'import os; os.unshare(os.CLONE_NEWUSER)'", "namespaces"),
        ("seq 100000 >&2; sudo busybox mount -t tmpfs none /mnt", "mount"),
        ("sudo ip link add type veth", "network"),
        ("sudo mknod /tmp/device c 1 3", "devices"),
        ("docker run hello", "Docker"),
    ],
)
def test_it_is_explained_beside_the_output(default, script, what):
    ran = default.run("sh", "-c", script)
    assert ran.reason == "needs_microvm", ran.stderr[-500:]
    message = ran.command["exitReason"]["message"]
    assert (what in message, "--engine microvm" in message) == (True, True)
    assert "microVM" not in ran.stdout + ran.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is written for x86")
def test_a_32_bit_program_is_explained_to_every_client(server, default):
    default.sh(BUILD_32_BIT)
    assert "32-bit" in default.run("./old").stderr
    ran = server.cli("exec", default.name, "--", "./old", check=False)
    assert (ran.returncode, ran.stdout, "32-bit" in ran.stderr) == (159, "", True)
    client = pinfold.Client(url=server.url, token=server.token)
    with pytest.raises(pinfold.PinfoldError, match=r"32-bit.*microvm"):
        pinfold.Sandbox.get(default.name, client=client).run(
            "./old || exit 1", shell=True, check=True
        )


@pytest.mark.parametrize(
    "script",
    [
        "unshare -U true; true",
        "unshare -U true 2>/dev/null; exit 3",
        "unshare -U true || echo doing without >&2; ls /missing",
        "exec 2>&1; unshare -U true; echo probe failed; seq 100; exit 1",
        "touch /etc/file",
        "mkdir -m 0 /tmp/mount; ls /tmp/mount 2>&1 | tr -d \\'; exit 1",
    ],
)
def test_a_probe_that_carries_on_raises_no_alarm(default, script):
    assert default.run("sh", "-c", script).reason is None


def test_the_terminals_shell_explains_it_at_the_prompt(default):
    command = default.start(*LOGIN_SHELL, attachStdin=True, pty={"cols": 200, "rows": 24})
    default.feed(
        command, b"false kept; echo =$_=$?; unshare -U true || :; unshare -U true; exit 0\n"
    )
    shown = default.finish(command).stdout
    assert (shown.count("--engine microvm"), "=kept=1" in shown) == (1, True)
