"""The gateway as a process: its privileges, its death, the server's absence, floods and leaks."""

import asyncio
import contextlib
import os
import select
import signal
import socket
import time
from pathlib import Path

import dns.message
import pytest

from pinfold.host.network import NAMESERVER, Limits, Summary, gateway_process
from pinfold.host.network.broker import new_authority
from pinfold.host.network.gateway.verdicts import KEPT_OF_EACH_KIND
from pinfold.model.egress.policy import Domain, Rule
from pinfold.model.errors import UnavailableError
from tests.support.network import ECHO_PORT, PUBLIC, echo
from tests.support.standin import ALLOW_ALL, IDS, allow, echoes, eventually

pytestmark = pytest.mark.anyio


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def held_namespaces():
    return sum(os.path.realpath(fd).count("/net:[") for fd in Path("/proc/self/fd").iterdir())


@contextlib.contextmanager
def watching(pid):
    """Gives a function that tells whether the process has exited."""
    with open(os.pidfd_open(pid)) as pidfd:
        yield lambda: select.select([pidfd], [], [], 0)[0]


async def test_the_gateway_has_no_privilege_and_sees_no_data(rig):
    proc = Path(f"/proc/{rig.gateway_pid}")
    lines = (proc / "status").read_text().splitlines()
    status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
    assert status["Uid"] == status["Gid"] == [str(IDS.gateway)] * 4
    assert (status["Groups"], status["NoNewPrivs"]) == ([], ["1"])
    assert {int(value[0], 16) for key, value in status.items() if key.startswith("Cap")} == {0}
    assert (proc / "mem").stat().st_uid == 0, "it is dumpable"
    for hidden in (rig.directory, Path("/etc/passwd"), Path("/run")):
        assert not (proc / "root" / hidden.relative_to("/")).exists()
    mounts = [line.split() for line in (proc / "mounts").read_text().splitlines()]
    assert [mount[1] for mount in mounts if "rw" in mount[3].split(",")] == ["/proc"]


async def test_the_host_is_left_alone(rig, internet):
    def state():
        return internet.host.ip("link", "route", "rule")

    before = state()
    assert echoes((await rig.box(ALLOW_ALL)).connect("app.test", ECHO_PORT))
    with pytest.raises(UnavailableError, match="server's own net namespace"):
        await rig.network.attach("mistake", os.getpid())
    assert state() == before


async def test_traffic_stops_with_the_gateway_and_resumes_with_the_next(own_rig):
    box = await own_rig.box(allow("app.test"))
    address = box.resolve("app.test")
    stream = box.connect(address, ECHO_PORT)
    assert echoes(stream)
    os.kill(own_rig.gateway_pid, signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        stream.recv(1)

    def works():
        with box.socket() as attempt:
            attempt.settimeout(0.2)
            attempt.connect((address, ECHO_PORT))
            return echoes(attempt)

    await eventually(works)
    assert "403" in box.get("evil.test")


async def test_calls_ride_out_the_gateways_death(own_rig):
    box, doomed = await own_rig.box(ALLOW_ALL), await own_rig.box(ALLOW_ALL)
    os.kill(own_rig.gateway_pid, signal.SIGKILL)
    summary, _ = await asyncio.gather(
        own_rig.network.detach(doomed.name), box.configure(allow("app.test"))
    )
    assert summary == await own_rig.network.detach(doomed.name) == Summary()
    assert "200 OK" in box.get("app.test")
    assert "403" in box.get("evil.test")


async def test_sessions_outlast_the_server_and_the_gateway_outlasts_none(own_rig):
    rig = own_rig
    box, dropped = await rig.box(allow("app.test")), await rig.box(ALLOW_ALL)
    stream, pid = box.connect("app.test", ECHO_PORT), rig.gateway_pid
    await rig.leave()
    assert echoes(stream)
    assert "200 OK" in box.get("app.test")

    await rig.open()
    await rig.network.retain({box.name})
    await rig.network.attach(box.name, box.pid)
    await box.configure(allow("app.test"))
    assert rig.gateway_pid == pid
    assert echoes(stream)
    assert await box.log(protocol="http")
    await eventually(lambda: "eth0" not in dropped.namespace.ip("link"))

    with watching(pid) as exited:
        await rig.leave()
        box.end()
        await eventually(exited)


async def test_a_gateway_of_another_version_is_replaced(own_rig, monkeypatch):
    box = await own_rig.box(ALLOW_ALL)
    address = box.resolve("app.test")
    monkeypatch.setattr(gateway_process, "VERSION", gateway_process.VERSION + 1)
    with watching(own_rig.gateway_pid) as exited:
        await own_rig.open()
        assert exited()
    await own_rig.network.attach(box.name, box.pid)
    await box.configure(allow("app.test"))
    assert echoes(box.connect(address, ECHO_PORT))


async def test_closing_with_no_session_leaves_no_gateway(own_rig):
    with watching(own_rig.gateway_pid) as exited:
        await own_rig.leave()
        assert exited()


async def test_a_flood_meets_its_limits_and_spares_the_neighbour(rig, internet):
    await rig.open(limits=Limits(connections=50, connections_per_second=2000))
    flooder, quiet = await rig.box(allow("app.test")), await rig.box(ALLOW_ALL)
    assert "200 OK" in flooder.get("app.test")
    address = flooder.resolve("app.test")
    held = [flooder.connect(address, ECHO_PORT) for _ in range(50)]
    for port in range(1000, 1400):
        with contextlib.suppress(ConnectionResetError):
            flooder.connect(address, port)
    datagrams = flooder.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for number in range(2000):
        wire = dns.message.make_query(f"n{number}.evil.test", "A").to_wire()
        datagrams.sendto(wire, (NAMESERVER, 53))
        datagrams.sendto(wire, (PUBLIC, 1000 + number))

    assert "200 OK" in quiet.get("app.test")
    await eventually(lambda: flooder.log(rule="connection limit", port=1399))
    assert sum(map(echoes, held)) in (49, 50)
    assert len(await flooder.log(open=False)) <= 3 * KEPT_OF_EACH_KIND + 3
    assert await flooder.log(protocol="http", verdict="allowed")


async def test_a_shortage_of_descriptors_falls_on_the_greedy(own_rig):
    # The gateway inherits the limit, and the test's own process must keep its own.
    script = 'ulimit -n 400 && exec setpriv --bounding-set -sys_resource "$@"'
    with pytest.MonkeyPatch.context() as patch:
        start = gateway_process.spawn
        patch.setattr(
            gateway_process, "spawn", lambda argv, *a: start(["sh", "-c", script, "-", *argv], *a)
        )
        await own_rig.open()
    greedy, modest = await own_rig.box(ALLOW_ALL), await own_rig.box(ALLOW_ALL)

    def served(box):
        with contextlib.suppress(ConnectionResetError):
            return echoes(box.connect(PUBLIC, ECHO_PORT))

    assert 50 < sum(bool(served(greedy)) for _ in range(200)) < 200
    assert all(served(modest) for _ in range(20))
    assert served(await own_rig.box(ALLOW_ALL))


async def test_the_brokers_own_connections_are_counted(rig, internet):
    certificate, key = new_authority("sandbox")
    (rig.directory / "ca.pem").write_text(certificate)

    def stall(handler):
        time.sleep(1)
        handler.send_error(504)

    internet.routes["/stall"] = stall
    await rig.open(limits=Limits(connections=3))
    policy = allow(Domain("app.test", (Rule(headers={"X-Key": "top-secret"}),)))
    box = await rig.box(policy, ca_cert_pem=certificate, ca_key_pem=key)
    options = "-sZ", "--http2", "--cacert", rig.directory / "ca.pem"
    assert "3 connections open" in box.run("curl", *options, "https://app.test/stall?[1-8]").stdout


async def test_what_comes_too_fast_waits(rig):
    await rig.open(limits=Limits(connections_per_second=0.01, questions_per_second=0.01))
    hasty, quiet = await rig.box(ALLOW_ALL), await rig.box(ALLOW_ALL)
    datagrams = hasty.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for _ in range(5):
        datagrams.sendto(dns.message.make_query("app.test", "A").to_wire(), (NAMESERVER, 53))
        hasty.connect(PUBLIC, ECHO_PORT).send(b"\0ping")
    assert echoes(quiet.connect("app.test", ECHO_PORT))
    await eventually(lambda: hasty.log(protocol="tcp"))
    assert [entry.count for entry in await hasty.log()] == [1, 1]


async def test_one_sandbox_cannot_use_up_the_hosts_ports_for_a_destination(rig, internet):
    await rig.open(limits=Limits(dials_per_second=0.5))
    hasty, quiet = await rig.box(ALLOW_ALL), await rig.box(ALLOW_ALL)
    port = internet.serve(0, echo)
    for _ in range(100):
        hasty.connect(PUBLIC, port).send(b"\0")
    await eventually(lambda: len(internet.arrivals) >= 14)
    assert echoes(quiet.connect(PUBLIC, port))
    await asyncio.sleep(1)
    assert len(internet.arrivals) < 50


async def test_nothing_is_left_after_many_sessions(rig):
    async def cycle():
        box = await rig.box(allow("app.test"))
        streams = [box.connect("app.test", port) for port in (ECHO_PORT, 80, 443)]
        assert echoes(streams[0])
        streams[1].send(b"GET / HTTP/1.1\r\nHost: app.test\r\n\r\n")
        assert streams[1].recv(1)
        summary = await rig.network.detach(box.name)
        assert summary.sent_bytes
        assert not any(entry.open for entry in summary.connections)
        return box

    (await cycle()).end()
    before = descriptors(rig.gateway_pid), held_namespaces()
    boxes = [await cycle() for _ in range(20)]
    for box in boxes:
        # The far end of the veth goes only with the gateway's namespace.
        await eventually(lambda box=box: "eth0" not in box.namespace.ip("link"))
        box.end()
    assert descriptors(rig.gateway_pid) <= before[0]
    assert held_namespaces() == before[1]
    assert os.listdir(rig.directory / "names") == [rig.keeper.name]
