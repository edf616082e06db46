# mypy: allow-untyped-calls
"""Throughput and new connections from a sandbox, beside a direct connection and pasta.

All of it happens in the tests' made-up internet. Each contender runs the same client, from the
default image's files, and the client times itself.
"""

import dataclasses
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.rows import RateRow, Row
from benchmarks.timing import Stopwatch, compare
from pinfold.control.network.host_network import save_host_network
from pinfold.host.network import Limits
from pinfold.model.egress.policy import HostNetwork
from tests.support.network import PUBLIC, RESOLVER, Internet, Namespace

Runner = Callable[..., str]
"""Runs a command on some contender's network, and returns what it printed."""

_PASSED, _BROKERED = "passed.test", "brokered.test"
_POLICY = {"allow": {"*": [], _BROKERED: [{"transform": [{"headers": {"X-Key": "benchmark"}}]}]}}
_MEGABYTE = bytes(1_000_000)
_MOST_ROUNDS = 5
_CLIENT = """
import socket, ssl, sys, time

address, port, name, authority, connections, megabytes = sys.argv[1:]
context = ssl.create_default_context() if name else None
if name:
    context.load_verify_locations(cadata=authority)
request = f"GET /{megabytes} HTTP/1.1\\r\\nHost: {name or address}\\r\\n"
request += "Connection: close\\r\\n\\r\\n"
buffer = bytearray(1 << 20)
start = time.perf_counter()
for _ in range(int(connections)):
    peer = socket.create_connection((address, int(port)))
    peer.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    with context.wrap_socket(peer, server_hostname=name) if name else peer as stream:
        stream.sendall(request.encode())
        assert stream.recv(12) == b"HTTP/1.1 200"
        total = 0
        while count := stream.recv_into(buffer):
            total += count
        assert total > int(megabytes) * 1_000_000
print(time.perf_counter() - start)
"""


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    rootfs = pinfold.default_rootfs()
    with ExitStack() as stack:
        internet = stack.enter_context(Internet())
        stack.enter_context(internet.host.entered())
        pinfold = stack.enter_context(_moved_inside(pinfold.home, internet))
        created = pinfold.create(timeout=3_600_000, networkPolicy=_POLICY)
        behind_pasta = stack.enter_context(_pasta())

        runners: dict[str, Runner] = {
            "pinfold": partial(pinfold.run, created),
            "direct": partial(_output, "chroot", str(rootfs)),
            "pasta": partial(_output, *behind_pasta.prefix, "chroot", str(rootfs)),
        }
        work = _Work(internet, runners, min(rounds, _MOST_ROUNDS))
        return [
            *work.compare("download of 1,000 MB", tls=False, megabytes=1000),
            *work.compare("download of 100 MB over TLS", tls=True, megabytes=100),
            *work.compare("200 connections in turn, a GET each", tls=False, connections=200),
            *work.compare("40 TLS connections in turn, a GET each", tls=True, connections=40),
        ]


class _Work:
    def __init__(self, internet: Internet, runners: Mapping[str, Runner], rounds: int) -> None:
        self._runners = runners
        self._rounds = rounds
        self._authority = internet.ca.pem
        self._ports = {tls: internet.serve(0, _answer, tls=tls) for tls in (False, True)}
        for name in (_PASSED, _BROKERED):
            internet.dns.add(name)

    def compare(
        self, work: str, *, tls: bool, connections: int = 1, megabytes: int = 0
    ) -> list[Row]:
        def trial(run: Runner, name: str, stopwatch: Stopwatch) -> None:
            port = self._ports[tls]
            arguments = (PUBLIC, port, name, self._authority, connections, megabytes)
            stopwatch.seconds = float(run("python3", "-c", _CLIENT, *map(str, arguments)))
            if run is self._runners["pinfold"]:
                # Stay within a sandbox's allowance, or that is all that would be measured.
                time.sleep(connections / Limits().connections_per_second)

        name = _PASSED if tls else ""
        trials = {each: partial(trial, run, name) for each, run in self._runners.items()}
        if tls:
            trials["pinfold, brokered"] = partial(trial, self._runners["pinfold"], _BROKERED)
        amount, unit = (megabytes, "MB") if megabytes else (connections, "connections")
        targets = {"pinfold": 2} if megabytes else None
        return [
            RateRow(**dataclasses.asdict(row), per_second=amount * 1000 / row.median_ms, unit=unit)
            for row in compare(work, trials, peer="direct", rounds=self._rounds, targets=targets)
        ]


def _answer(peer: socket.socket) -> None:
    """The path is how many megabytes to send."""
    peer.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
    if request := peer.recv(4096):
        megabytes = int(request.split()[1][1:])
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        peer.sendall(head % (megabytes * len(_MEGABYTE)))
        for _ in range(megabytes):
            peer.sendall(_MEGABYTE)


@contextmanager
def _moved_inside(home: Path, internet: Internet) -> Iterator[Installation]:
    """The same home, with its images, served from the calling thread's namespace."""
    server = [sys.executable, "-m", "pinfold", "server"]
    run = partial(subprocess.check_output, env={**os.environ, "PINFOLD_HOME": str(home)})
    run([*server, "stop"])
    save_host_network(home, HostNetwork(extra_cas=(internet.ca.pem,)))
    with (home / "config.toml").open("a") as config:
        config.write(f'\n[network]\nresolvers = ["{RESOLVER}"]\n')
    try:
        run([*server, "start"])
        yield Installation(home)
    finally:
        run([*server, "stop", "--sandboxes"])


@contextmanager
def _pasta() -> Iterator[Namespace]:
    with closing(Namespace()) as namespace:
        argv = ["pasta", "--foreground", "--quiet", "--config-net", "--ipv4-only", "--runas=0"]
        argv += ["-t", "none", "-u", "none", "-T", "none", "-U", "none", "--no-netns-quit"]
        argv += ["--netns", f"/proc/self/fd/{namespace.fd}"]
        with subprocess.Popen(argv, pass_fds=[namespace.fd]) as pasta:
            try:
                while "default" not in namespace.ip("route show"):
                    if pasta.poll() is not None:
                        raise RuntimeError("pasta did not start.")
                    time.sleep(0.05)
                yield namespace
            finally:
                pasta.kill()


def _output(*argv: str) -> str:
    return subprocess.check_output(argv, text=True, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"})
