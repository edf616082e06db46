"""A server that other machines reach by name, in a network namespace, and what they do with it."""

import contextlib
import datetime
import hashlib
import json
import os
import random
import re
import socket
import ssl

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from websockets.sync.client import connect

import pinfold
from pinfold.sdk.transport.backends.origin import tls_context
from tests.support.api import DRIVES, EXTRAS
from tests.support.checkout import CHECKOUT
from tests.support.network import Namespace
from tests.support.server import TINY, Server, eventually

MANUAL = CHECKOUT / "docs/guides/remote.md"
API_NAME, PREVIEW_NAMES = "pinfold.example.com", "*.previews.example.net"
ADDRESS = "198.51.100.2"
"""The server's, in its namespace."""
NGINX_MAIN = """
daemon off;
pid nginx.pid;
events {}
http {
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path other; uwsgi_temp_path other; scgi_temp_path other;
    include pinfold.conf;
}
"""
# Shows a request its own head. To a WebSocket it says hello, and answers a ping.
_SITE = r"""
head=$(while read -r line && [ ${#line} -gt 1 ]; do echo "$line"; done | tr -d '\r')
key=$(echo "$head" | sed -n 's/^sec-websocket-key: //Ip')
[ "$key" ] || exec printf 'HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s' ${#head} "$head"
digest=$(printf %s258EAFA5-E914-47DA-95CA-C5AB0DC85B11 $key | sha1sum | head -c 40)
accept=$(echo $digest | xxd -r -p | base64)
printf 'HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n'
printf 'Sec-WebSocket-Accept: %s\r\n\r\n\201\005hello' $accept
head -c 10 > /dev/null; printf '\201\004pong\210\000'
"""


def from_the_manual(heading, language):
    section = MANUAL.read_text().partition(f"# {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


class Issuer:
    """A private CA, with certificates for the manual's names in `directory`."""

    def __init__(self, directory):
        self.directory, self.path = directory, directory / "ca.crt"
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._write(self.path, self._key, x509.BasicConstraints(ca=True, path_length=None), 1)
        self.context = ssl.create_default_context(cafile=self.path)
        self.issue("api", API_NAME, "localhost")
        self.issue("previews", PREVIEW_NAMES)

    def issue(self, stem, *names, days=1):
        """Writes STEM.crt and STEM.key, and returns the certificate as DER."""
        key = ec.generate_private_key(ec.SECP256R1())
        form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        pem = key.private_bytes(*form, serialization.NoEncryption())
        (self.directory / f"{stem}.key").write_bytes(pem)
        subjects = x509.SubjectAlternativeName(list(map(x509.DNSName, names)))
        return self._write(self.directory / f"{stem}.crt", key, subjects, days)

    def _write(self, path, key, extension, days):
        now, is_ca = datetime.datetime.now(datetime.UTC), key is self._key
        usage = x509.KeyUsage(True, False, False, False, False, is_ca, is_ca, False, False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        certificate = (
            x509.CertificateBuilder(
                issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
                subject_name=x509.Name.from_rfc4514_string(f"CN={path.stem}"),
                public_key=key.public_key(),
                serial_number=x509.random_serial_number(),
                not_valid_before=now - datetime.timedelta(days=2),
                not_valid_after=now + datetime.timedelta(days=days),
            )
            .add_extension(extension, is_ca)
            .add_extension(usage, True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(issuer, False)
            .sign(self._key, hashes.SHA256())
        )
        path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        return certificate.public_bytes(serialization.Encoding.DER)


@contextlib.contextmanager
def served(config, directory):
    """The calling thread joins its namespace, knows its names and trusts its CA, at `.issuer`."""
    server, lookup = Server(), socket.getaddrinfo
    server.issuer = Issuer(directory)
    path = server.home / "config.toml"
    usual = "[engine]" + path.read_text().partition("[engine]")[2]
    path.write_text(config.replace("/etc/ssl/pinfold", str(directory)) + usual)

    def resolve(host, *rest, **options):
        known = os.fsdecode(host or "").endswith((API_NAME, PREVIEW_NAMES[1:]))
        return lookup(ADDRESS if known else host, *rest, **options)

    with (
        contextlib.closing(Namespace()) as namespace,
        namespace.entered(),
        pytest.MonkeyPatch.context() as patch,
    ):
        namespace.ip(f"address add {ADDRESS}/32 dev lo")
        patch.setattr(socket, "getaddrinfo", resolve)
        patch.setenv("no_proxy", "*")
        patch.setenv("PINFOLD_CA_FILE", str(server.issuer.path))
        tls_context.cache_clear()
        try:
            server.start().add_tiny_image()
            server.browser = httpx.Client(verify=server.issuer.context, trust_env=False, timeout=60)
            with server.browser:
                yield server
        finally:
            tls_context.cache_clear()
            log = server.remove()
    assert "Traceback" not in log, log


@contextlib.contextmanager
def sandbox_with_site(server, url):
    client = pinfold.Client(url=url, token=server.token)
    with pinfold.Sandbox.create(image=TINY, ports=[3000], client=client) as sandbox:
        sandbox.files.write("site", _SITE)
        sandbox.start(["nc", "-ll", "-p", "3000", "-e", "sh", "site"])
        eventually(lambda: server.browser.get(sandbox.url(3000)).is_success)
        yield sandbox


def authorised(server):
    return {"Authorization": f"Bearer {server.token}"}


def recorded_address(server, http, url, drive):
    """In the audit log, for a caller who claims to be 192.0.2.66."""
    headers = authorised(server) | {"X-Forwarded-For": "192.0.2.66"}
    http.post(f"{url}{DRIVES}/{drive}", json={}, headers=headers)
    entries = eventually(lambda: server.api.get(f"{EXTRAS}/audit", target=drive)["entries"])
    return entries[0]["address"]


def check_streaming(sandbox):
    """The command cannot end until its first words have been read."""
    script = "echo early; until [ -e seen ]; do usleep 20000; done; echo late"
    with sandbox.stream(["sh", "-c", script]) as output:
        assert next(output).data == b"early\n"
        sandbox.files.write("seen", "")
        assert b"".join(chunk.data for chunk in output) == b"late\n"


def check_transfer(sandbox, size):
    content = random.Random(0).randbytes(size)
    sandbox.files.write("large", content)
    assert sandbox.run(["md5sum", "large"]).stdout_text[:32] == hashlib.md5(content).hexdigest()
    assert sandbox.files.read_bytes("large") == content


def check_terminal(server, sandbox, url):
    """As Vercel's CLI and the dashboard do it: by the URL that the server gives."""
    path = f"{url}/v2/sandboxes/sessions/{sandbox.info.session_id}/interactive"
    ticket = server.browser.post(path, json={}, headers=authorised(server)).json()
    assert ticket["url"] == f"wss{url.removeprefix('https')}/pinfold/v1/interactive"
    with connect(f"{ticket['url']}?token={ticket['token']}", ssl=server.issuer.context) as terminal:
        terminal.send(json.dumps({"type": "start", "command": "sh", "cols": 80, "rows": 24}))
        terminal.send(b"echo $((6 * 7))x; exit\n")
        assert b"42x" in b"".join(each for each in terminal if isinstance(each, bytes))


def check_preview(server, sandbox):
    url = sandbox.url(3000)
    headers = {"Origin": url, "X-Forwarded-Proto": "gopher"}
    head = server.browser.get(url, headers=headers).text.lower().split("\n")
    assert {"host: localhost:3000", "origin: http://localhost:3000"} <= set(head)
    assert [line for line in head if "forwarded-proto" in line] == []
    with connect("wss" + url.removeprefix("https"), ssl=server.issuer.context) as visitor:
        assert visitor.recv(30) == "hello"
        visitor.send("ping")
        assert visitor.recv(30) == "pong"
