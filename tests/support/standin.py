"""Stand-ins for sandboxes, and a Network inside the made-up internet."""

import asyncio
import contextlib
import itertools
import secrets
import socket
import ssl
import subprocess
import time

import dns.message
import dns.query

from pinfold.host.cgroups import placement
from pinfold.host.cgroups.gateway import GatewayCgroup
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.host.ids import IdRange
from pinfold.host.network import NAMESERVER, Network, NetworkOptions, SessionNetwork
from pinfold.host.worker import Worker
from pinfold.model.egress.policy import Domain, Policy
from pinfold.model.units import MIB
from tests.support.network import RESOLVER, Namespace

IDS = IdRange(0x7FFE_0000, 0x3FE0_0000)
ALLOW_ALL, DENY_ALL = Policy("allow-all"), Policy("deny-all")
PATIENCE_S = 20

_numbers = itertools.count()


def allow(*domains, cidrs=(), deny=()):
    listed = tuple(Domain(each) if isinstance(each, str) else each for each in domains)
    return Policy("custom", listed, tuple(cidrs), tuple(deny))


async def eventually(probe):
    """The first true result of `probe`, which may be async, and may raise OSError until then."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with contextlib.suppress(OSError):
            result = probe()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)


def read_to_end(stream):
    return b"".join(iter(lambda: stream.recv(1 << 16), b""))


def echoes(stream, data=b"\0ping"):
    try:
        stream.sendall(data)
        return stream.recv(len(data), socket.MSG_WAITALL) == data
    except ConnectionError:
        return False


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def in_records(hello, size):
    """The same handshake message, cut into records of that size."""
    pieces = [hello[at : at + size] for at in range(5, len(hello), size)]
    return b"".join(hello[:3] + len(piece).to_bytes(2) + piece for piece in pieces)


class Rig:
    """Use it from a thread that has entered the internet's host namespace."""

    def __init__(self, internet, directory):
        self.internet = internet
        self.directory = directory
        self.network = None
        self.keeper = self._worker = None
        self.uncharged = Uncharged()
        parent = placement.MOUNT if placement.is_v2() else placement.own_cgroups()["memory"]
        self.cgroup = GatewayCgroup(parent / f"test-gateway-{secrets.token_hex(4)}", 768 * MIB)
        self._boxes = []

    async def open(self, **options):
        """Also stands for a restart of the server."""
        await self.leave()
        options = {"resolvers": [RESOLVER], "extra_ca_pem": self.internet.ca.pem} | options
        self._worker = Worker(["pinfold.host.network.wiring"])
        self.network = await Network.open(
            self.directory,
            IDS,
            NetworkOptions(**options),
            self.cgroup,
            self.uncharged,
            self._worker,
        )

    async def leave(self):
        if self.network:
            await self.network.close()
            self.network = None
        if self._worker:
            await self._worker.close()
        with contextlib.suppress(OSError):  # Its gateway may be serving on.
            self.cgroup.directory.rmdir()

    async def box(self, policy=None, **settings):
        box = Box(self)
        self._boxes.append(box)
        await self.network.attach(box.name, box.pid)
        if policy:
            await box.configure(policy, **settings)
        return box

    @property
    def gateway_pid(self):
        return self.network._gateway._process.pid

    async def clear(self):
        kept = [self.keeper] if self.keeper else []
        if self.network:
            await self.network.retain({box.name for box in kept})
        for box in set(self._boxes) - set(kept):
            box.end()
        self._boxes = kept
        assert "Traceback" not in (log := (self.directory / "gateway.log").read_text()), log


class Box:
    """A process in its own user and network namespaces. The test makes sockets in the latter."""

    def __init__(self, rig):
        self.name = f"session-{next(_numbers)}"
        self._rig = rig
        self._streams = []
        argv = ["unshare", "--user", "--net", "sh", "-c", "echo; exec cat"]
        self._process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._process.stdout.readline()
        self.pid = self._process.pid
        self.namespace = Namespace(self.pid)

    def end(self):
        if self._process.returncode is None:
            for stream in self._streams:
                stream.close()
            self.namespace.close()
            self._process.communicate()

    async def configure(self, policy, **settings):
        await self._rig.network.configure(self.name, SessionNetwork(policy, **settings))

    async def log(self, **wanted):
        entries = await self._rig.network.connections(self.name)
        return [e for e in entries if all(getattr(e, k) == v for k, v in wanted.items())]

    def socket(self, *arguments):
        self._streams.append(self.namespace.socket(*arguments))
        self._streams[-1].settimeout(PATIENCE_S)
        return self._streams[-1]

    def ask(self, name, kind="A", *, server=NAMESERVER, tcp=False):
        query = dns.message.make_query(name, kind, use_edns=0)
        with self.namespace.entered():
            return (dns.query.tcp if tcp else dns.query.udp)(query, server, PATIENCE_S)

    def resolve(self, host):
        return host if host[0].isdigit() else self.ask(host).answer[0][0].address

    def connect(self, host, port):
        stream = self.socket()
        stream.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
        stream.connect((self.resolve(host), port))
        return stream

    def secure(self, stream, name, ca_pem=None, *, protocols=()):
        context = ssl.create_default_context(cadata=ca_pem or self._rig.internet.ca.pem)
        context.set_alpn_protocols(protocols)
        self._streams.append(context.wrap_socket(stream, server_hostname=name))
        return self._streams[-1]

    def get(self, host, port=80, *, claiming=None):
        """The whole response to one plain request."""
        with self.connect(host, port) as stream:
            stream.sendall(request(claiming or f"{host}:{port}", close=True))
            return read_to_end(stream).decode()

    def run(self, *argv):
        """A real program, which looks names up through the gateway."""
        conf = self._rig.directory / "resolv.conf"
        conf.write_text(f"nameserver {NAMESERVER}\n")
        script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
        return subprocess.run(
            [*self.namespace.prefix, "unshare", "--mount", "sh", "-c", script, conf, *argv],
            env={"PATH": "/usr/bin:/bin"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )


def request(host, *, close=False):
    connection = "close" if close else "keep-alive"
    return f"GET / HTTP/1.1\r\nHost: {host}\r\nConnection: {connection}\r\n\r\n".encode()
