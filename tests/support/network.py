"""A made-up internet, in network namespaces that lead nowhere else.

    host namespace  198.51.100.2 ---- 198.51.100.1  far namespace
    (run Pinfold here)                (owns PUBLIC, PRIVATE and their like, and runs the servers)

    with Internet() as internet:
        internet.dns.add("app.test")                      # at PUBLIC, unless told otherwise
        subprocess.run([*internet.prefix, "pinfold", ...])  # with resolvers = [RESOLVER]
        with internet.host.entered():                     # to reach that server's loopback
            ...

Every server listens on all of the far side's addresses, and records what reached it.
"""

import base64
import contextlib
import datetime
import functools
import http.server
import json
import os
import select
import socket
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.linux.process import find_program

HOST, HOST_V6 = "198.51.100.2", "2001:db8:1::2"
NEIGHBOUR_V6 = "2001:db8:1::1"
PUBLIC, OTHER_PUBLIC, PUBLIC_V6 = "203.0.113.10", "203.0.113.200", "2001:db8:2::10"
PRIVATE, LINK_LOCAL, CGNAT = "10.99.0.10", "169.254.7.7", "100.64.7.7"
RESOLVER = "10.99.0.53"
ECHO_PORT, BANNER_PORT, PROXY_PORT = 7, 25, 3128
BANNER = b"220 far side\r\n"
PROXY_LOGIN = "user:pa55word"
PROXY_URL = f"http://{PROXY_LOGIN}@10.99.0.80:{PROXY_PORT}"


class Namespace:
    """A new network namespace, or that of a process."""

    def __init__(self, pid=None):
        if pid:
            self.fd = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
        else:
            with _returning():
                linux.unshare(linux.CLONE_NEWNET)
                self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        self.prefix = ["nsenter", f"--net={self.path}"]
        self.ip("link set lo up")

    def close(self):
        os.close(self.fd)

    @contextlib.contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile stay inside."""
        with _returning():
            linux.setns(self.fd, linux.CLONE_NEWNET)
            yield

    def ip(self, *commands):
        argv = [*self.prefix, find_program("ip"), "-batch", "-"]
        return subprocess.check_output(argv, input="\n".join(commands), text=True)

    def socket(self, *arguments):
        with self.entered():
            return socket.socket(*arguments)


@contextlib.contextmanager
def _returning():
    with closing_fd(os.open("/proc/thread-self/ns/net", os.O_RDONLY)) as home:
        try:
            yield
        finally:
            linux.setns(home, linux.CLONE_NEWNET)


class Internet:
    def __init__(self):
        self._stack = contextlib.ExitStack()
        self.host = self._stack.enter_context(contextlib.closing(Namespace()))
        self.far = self._stack.enter_context(contextlib.closing(Namespace()))
        self.prefix = self.host.prefix
        self._wire()
        self.ca = Authority(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
        self.arrivals = []
        """The (address, port) that each accepted connection was made to."""
        self.requests = []
        """Each HTTP request, as the JSON that it was answered with."""
        self.tunnels = []
        """What each CONNECT asked the proxy for."""
        self.routes = {}
        """From a path to a function of the BaseHTTPRequestHandler, which answers in its own way."""
        self.dns = Dns(self.far)
        self._stack.callback(self.dns.close)
        self.serve(ECHO_PORT, echo)
        self.serve(BANNER_PORT, lambda peer: (peer.sendall(BANNER), echo(peer)))
        self.serve(PROXY_PORT, self._proxy)
        for port in (80, 8080):
            self.serve(port, self.http)
        self.serve(443, self.http, tls=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def forget(self):
        for record in (self.arrivals, self.requests, self.tunnels, self.dns.questions):
            record.clear()

    def serve(self, port, handle, *, tls=False, namespace=None):
        """Call `handle(socket)` in a thread for each connection. Returns the port."""
        listener = (namespace or self.far).socket(socket.AF_INET6)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("::", port))
        listener.listen(1024)

        def attend(peer):
            with contextlib.suppress(OSError), peer:
                address, port = peer.getsockname()[:2]
                self.arrivals.append((address.removeprefix("::ffff:"), port))
                with self.ca.accept(peer) if tls else peer as stream:
                    handle(stream)

        def accept():
            with contextlib.suppress(OSError), listener:
                while True:
                    _background(attend, listener.accept()[0])

        _background(accept)
        self._stack.callback(listener.shutdown, socket.SHUT_RDWR)
        return listener.getsockname()[1]

    def http(self, peer):
        """Answers with the request as JSON. `/redirect/URL` redirects."""
        _Handler(peer, ("", 0), self)

    def _wire(self):
        self.host.ip(
            f"link add wan type veth peer name lan netns {self.far.path}",
            f"address add {HOST}/24 dev wan",
            f"address add {HOST_V6}/64 dev wan nodad",
            "link set wan up",
        )
        self.far.ip(
            "address add 198.51.100.1/24 dev lan",
            f"address add {NEIGHBOUR_V6}/64 dev lan nodad",
            f"address add {PUBLIC_V6}/128 dev lan nodad",
            "link set lan up",
            *(
                f"route add local {owned} dev lo"
                for owned in ("203.0.113.0/24", "10.99.0.0/16", LINK_LOCAL, CGNAT)
            ),
        )
        self.host.ip("route add default via 198.51.100.1", f"route add ::/0 via {NEIGHBOUR_V6}")

    def _proxy(self, peer):
        with peer.makefile("rb", buffering=0) as lines:
            target = lines.readline().split()[1].decode()
            headers = b"".join(iter(lambda: lines.readline().strip(), b""))
        if base64.b64encode(PROXY_LOGIN.encode()) not in headers:
            peer.sendall(b"HTTP/1.1 407 Who are you\r\n\r\n")
            return
        self.tunnels.append(target)
        host, _, port = target.rpartition(":")
        address = self.dns.records[host]["A"][0] if host in self.dns.records else host
        with self.far.socket() as server:
            server.connect((PUBLIC if host.endswith(".proxied") else address, int(port)))
            peer.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(peer, server)


def relay(one, another):
    """Pass bytes both ways until either socket ends."""
    other = {one: another, another: one}
    while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
        other[ready].sendall(data)


def reply(request, status, body=b"", kind="text/plain"):
    """Answer a request from one of an `Internet`'s routes."""
    request.send_response(status)
    request.send_header("Content-Type", kind)
    request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    request.wfile.write(body)


def echo(peer):
    while data := peer.recv(1 << 16):
        peer.sendall(data)


def _background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        if route := self.server.routes.get(self.path.partition("?")[0]):
            route(self)
            return
        seen = {
            "method": self.command,
            "path": self.path,
            "headers": {name.lower(): value for name, value in self.headers.items()},
            "body": self.rfile.read(int(self.headers["Content-Length"] or 0)).decode("latin-1"),
        }
        self.server.requests.append(seen)
        body = json.dumps(seen).encode()
        location = self.path.partition("/redirect/")[2]
        self.send_response(302 if location else 200)
        if location:
            self.send_header("Location", location)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = answer  # noqa: N815

    def log_message(self, *_):
        pass


class Dns:
    def __init__(self, namespace):
        self.records = {}
        self.questions = []
        """Each name that was asked about."""
        self._socket = namespace.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((RESOLVER, 53))
        _background(self._serve)

    def add(self, name, *addresses, **other_types):
        """Replaces the name's records. For example `add("a.test", PUBLIC, TXT=["hello"])`."""
        addresses = addresses or (PUBLIC,)
        self.records[name] = {
            "A": [each for each in addresses if ":" not in each],
            "AAAA": [each for each in addresses if ":" in each],
            **other_types,
        }

    def close(self):
        # It reports that the socket is not connected, and still wakes the reader.
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _serve(self):
        with self._socket:
            while (received := self._socket.recvfrom(4096))[0]:
                response = dns.message.make_response(dns.message.from_wire(received[0]))
                question = response.question[0]
                name, kind = question.name.to_text(True), dns.rdatatype.to_text(question.rdtype)
                self.questions.append(name)
                if name not in self.records:
                    response.set_rcode(dns.rcode.NXDOMAIN)
                elif texts := self.records[name].get(kind):
                    response.answer.append(
                        dns.rrset.from_text(question.name, 0, "IN", kind, *texts)
                    )
                self._socket.sendto(response.to_wire(), received[1])


class Authority:
    """The CA of the far side, whose servers have a certificate for any name that they are asked."""

    def __init__(self, directory):
        self._directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._lock = threading.Lock()
        self._context = functools.cache(self._make_context)
        self.pem = self._sign("Test CA", x509.BasicConstraints(ca=True, path_length=None))
        self.path = directory / "ca.pem"
        self.path.write_text(self.pem)
        self.server_names = []

    def server_context(self):
        with self._lock:
            return self._context("unnamed.test")

    def accept(self, peer):
        return self.server_context().wrap_socket(peer, server_side=True)

    def _choose(self, stream, name, _):
        self.server_names.append(name)
        if name:
            with self._lock:
                stream.context = self._context(name)

    def issue(self, name):
        """A server's certificate and key, as PEM."""
        key = self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        return self._sign("Test server", names) + key.decode()

    def _make_context(self, name):
        leaf = self._directory / "leaf.pem"
        leaf.write_text(self.issue(name))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(leaf)
        context.sni_callback = self._choose
        return context

    def _sign(self, subject, extension):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=Test CA"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=self._key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=1),
        )
        # Python 3.13 verifies strictly, and wants all of these.
        is_ca, public = isinstance(extension, x509.BasicConstraints), self._key.public_key()
        usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
        certificate = (
            builder.add_extension(extension, is_ca)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(public), False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM).decode()
