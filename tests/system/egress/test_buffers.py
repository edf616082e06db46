"""What a sandbox's connections hold is bounded, and is counted as its memory."""

import socket

import pytest

from pinfold.host.cgroups import placement
from pinfold.model.units import MIB
from tests.support.api import EXTRAS
from tests.support.network import PUBLIC
from tests.support.server import eventually
from tests.system.network.gauges import socket_bytes

pytestmark = pytest.mark.container_only("a microVM's sockets are inside its fixed memory")

NEVER_READS = """
import socket, sys, time
held = [socket.create_connection((sys.argv[1], int(sys.argv[2]))) for _ in range(300)]
for each in held:
    each.send(b"\\0")
for each in held:
    each.recv(1, socket.MSG_PEEK)
open("opened", "w")
sys.stdin.read()
print({sum(iter(lambda: len(each.recv(1 << 20)), 0)) for each in held[::20]})
"""
STUFFS_LOOPBACK = """
import socket, sys, time
listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)
held, sent = [], 0
while sent < 400e6 and len(held) < int(sys.argv[2]):
    held.append(writer := socket.create_connection(listener.getsockname()))
    if sys.argv[1] == "accepted":
        held.append(listener.accept()[0])
    writer.setblocking(False)
    try:
        sent += writer.send(bytes(int(sys.argv[3])))
    except BlockingIOError:
        pass
open("opened", "w")
time.sleep(20)
"""


def shown_memory(box):
    (session,) = box.api.get(f"{EXTRAS}/activity", name=box.name, samples=1)["sessions"]
    return sum(sample["memoryBytes"] for sample in session["samples"])


def queued_inside(box):
    lines = box.sh("tail -n +2 /proc/net/tcp").splitlines()
    return sum(int(each, 16) for line in lines for each in line.split()[4].split(":"))


def await_opened(box):
    box.sh("until [ -e opened ]; do sleep 0.05; done")


def test_connections_that_nobody_reads_hold_little_are_counted_and_lose_nothing(
    online, internet, sandbox
):
    def answer(peer):
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32768)
        peer.recv(1)
        for _ in range(32):
            peer.sendall(bytes(65536))

    box = sandbox(resources={"memory": 128})
    port = internet.serve(0, answer)
    command = box.start("python3", "-c", NEVER_READS, PUBLIC, str(port), attachStdin=True)
    await_opened(box)

    def counted():
        in_gateway, inside = socket_bytes(online.gateway_pid()), queued_inside(box)
        assert in_gateway < 64 * MIB
        assert inside < 64 * MIB
        return shown_memory(box) > in_gateway + inside > 16 * MIB

    eventually(counted)
    assert online.api.get(f"{EXTRAS}/capacity")["machine"]["memory"]["used"] > 32 * MIB
    box.feed(command, close=True)
    assert box.finish(command).stdout == f"{{{2 * MIB}}}\n"
    eventually(lambda: shown_memory(box) < 16 * MIB)


@pytest.mark.parametrize("who", [{}, {"user": "coder"}], ids=["administrator", "user"])
def test_connections_over_loopback_are_held_to_the_sandboxs_memory(sandbox, who):
    box = sandbox(resources={"memory": 128})
    box.api.post(f"{box.extras_path}/users", {"name": "coder"})
    box.start("python3", "-c", STUFFS_LOOPBACK, "accepted", "300", "4000000", cwd="/tmp", **who)
    # On cgroup v2 they take from the same limit as the program does, which may end it.
    box.sh("until [ -e /tmp/opened ] || ! pgrep python3; do sleep 0.05; done")
    assert placement.is_v2() or queued_inside(box) > 16 * MIB
    assert queued_inside(box) < 160 * MIB
    eventually(lambda: shown_memory(box) >= queued_inside(box))


def test_connections_that_are_never_accepted_are_no_escape(sandbox):
    box = sandbox(resources={"memory": 128})
    ran = box.run("python3", "-c", STUFFS_LOOPBACK, "unaccepted", "4000", "150000")
    assert (ran.code, ran.reason) == (137, "out_of_memory")
    assert "connections held more unread data" in ran.stderr
    assert queued_inside(box) < 16 * MIB
