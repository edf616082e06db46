"""A broker on a loopback port, in front of one server, and clients for it."""

import asyncio
import contextlib
import os
import socket
import ssl

import httpx
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from pinfold.host.network import Limits, SessionNetwork
from pinfold.host.network.broker import new_authority, new_signing_key
from pinfold.host.network.broker.serving import Broker
from pinfold.host.network.buffers import ConnectionAccount, GatewayBudget, SessionBudget
from pinfold.model.egress.policy import Policy, Rule
from tests.support.upstreams import UPSTREAM_CA

HOST = "localhost"
SECRET = "sk-live-4fJ9/x2+Qm7TzR0aLw"
BEARER = f"Bearer {SECRET}"
INJECT = Rule(headers={"Authorization": BEARER})
CA, CA_KEY = new_authority("tests")
SIGNING_KEY = new_signing_key()


def new_broker():
    settings = SessionNetwork(Policy("custom"), CA, CA_KEY, {"sandbox_name": "tests"}, SIGNING_KEY)
    return Broker(settings, UPSTREAM_CA)


def client_context(*protocols):
    context = ssl.create_default_context(cadata=CA)
    context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.set_alpn_protocols(protocols)
    return context


class Log:
    def __init__(self):
        self.up = self.down = 0
        self.notes = []

    def sent(self, count):
        self.up += count

    def received(self, count):
        self.down += count

    def note(self, text):
        self.notes.append(text)


async def run(*command, stdin=None, **environment):
    """With none of this machine's proxy or git settings."""
    pipe = asyncio.subprocess.PIPE
    environment |= {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        env=environment,
        stdin=pipe if stdin else asyncio.subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    )
    output, errors = await process.communicate(stdin or None)
    assert process.returncode == 0, errors
    return output


@contextlib.contextmanager
def account_for(client):
    account = ConnectionAccount(SessionBudget(GatewayBudget(Limits)), client)
    try:
        yield account
    finally:
        account.budget.close()
        account.close()


async def serve(broker, client, **options):
    """Closes `client` afterwards, as the gateway does."""
    with account_for(client) as account:
        await broker.serve(account, **{"rules_for": lambda _: ()} | options)


class Rig:
    """Whatever is dialled, it is `upstream` that answers."""

    def __init__(self, upstream, rules, *, tls, ca_path):
        self.upstream, self.rules, self.tls, self.ca_path = upstream, rules, tls, ca_path
        self.log = Log()
        self.dialled = []
        self.serving = []
        self._broker = new_broker()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setblocking(False)
        self._cleanup = contextlib.AsyncExitStack()
        self.port = self._listener.getsockname()[1]
        self.authority = f"{HOST}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.authority}"

    async def __aenter__(self):
        asyncio.get_running_loop().add_reader(self._listener, self._accept)
        return self

    async def __aexit__(self, *_):
        asyncio.get_running_loop().remove_reader(self._listener)
        self._listener.close()
        await self._cleanup.aclose()
        for task in self.serving:
            task.cancel()
        outcomes = await asyncio.gather(*self.serving, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        assert not [note for note in self.log.notes if SECRET in note or "q=" in note]

    @property
    def calls(self):
        return self.upstream.calls

    async def dial(self, host, port):
        self.dialled.append((host, port))
        sock = socket.socket()
        sock.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(sock, ("127.0.0.1", self.upstream.port))
        except BaseException:
            sock.close()
            raise
        return sock

    def _accept(self):
        client, _ = self._listener.accept()
        client.setblocking(False)
        serving = serve(
            self._broker,
            client,
            host=HOST,
            port=self.port,
            tls=self.tls,
            rules=self.rules,
            dial=self.dial,
            meter=self.log,
        )
        self.serving.append(asyncio.create_task(serving))

    def client(self, version="1.1"):
        client = httpx.AsyncClient(
            base_url=self.url,
            verify=client_context(),
            http2=version == "2",
            trust_env=False,
            timeout=60,
        )
        self._cleanup.push_async_callback(client.aclose)
        return client

    async def curl(self, path, *options, stdin=None):
        command = ["curl", "-sS", "--cacert", self.ca_path, *options, self.url + path]
        return await run(*command, stdin=stdin)

    async def connect(self, protocol="http/1.1", name=HOST):
        tls = {"ssl": client_context(protocol), "server_hostname": name} if self.tls else {}
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, **tls)
        self._cleanup.callback(writer.transport.abort)
        return reader, writer

    async def raw(self, data):
        """All that comes back before the broker hangs up. `HOST` stands for the authority."""
        reader, writer = await self.connect()
        writer.write(data.replace("HOST", self.authority).encode("latin-1"))
        head = await reader.readuntil(b"\r\n\r\n")
        if b"text/plain" in head:  # A refusal, after which the broker lingers.
            return head + await reader.readline()
        return head + await reader.read()

    async def ask(self, line, *headers):
        lines = [f"{line} HTTP/1.1", "Host: HOST", "Connection: close", *headers, "", ""]
        return await self.raw("\r\n".join(lines))

    async def http2(self):
        return RawHttp2(self.authority, *await self.connect("h2"))


class RawHttp2:
    """A client that sends whatever it is told to."""

    def __init__(self, authority, reader, writer):
        self._authority, self._reader, self.writer = authority, reader, writer
        self._events = []
        self.http = H2Connection(
            H2Configuration(validate_outbound_headers=False, normalize_outbound_headers=False)
        )
        self.http.initiate_connection()

    def request(self, headers=(), *, end=True, **pseudo):
        pseudo = {
            "method": "POST",
            "scheme": "https",
            "authority": self._authority,
            "path": "/",
        } | pseudo
        stream = self.http.get_next_available_stream_id()
        head = [(f":{name}", value) for name, value in pseudo.items()]
        self.http.send_headers(stream, [*head, *headers], end_stream=end)
        return stream

    async def next(self, *kinds):
        while True:
            while self._events:
                if isinstance(event := self._events.pop(0), kinds):
                    return event
            self.writer.write(self.http.data_to_send())
            data = await self._reader.read(1 << 16)
            assert data, "the broker hung up"
            self._events += self.http.receive_data(data)

    async def outcome(self):
        """The status, or None if the stream or the connection was refused."""
        refusals = (events.StreamReset, events.ConnectionTerminated)
        event = await self.next(events.ResponseReceived, *refusals)
        return None if isinstance(event, refusals) else int(dict(event.headers)[b":status"])
