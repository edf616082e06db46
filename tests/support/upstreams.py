"""Servers for a broker or a whole gateway to talk to, under a CA of their own.

`Upstream` speaks HTTP/1.1 and HTTP/2 and records what it is sent. It shares no HTTP code with
the broker. An app is `async def app(call)`: it reads `call` and answers through it.
"""

import asyncio
import contextlib
import json
import os
import ssl
from dataclasses import dataclass, field

import h11
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from pinfold.host.network.broker import new_authority
from pinfold.host.network.broker.keys import Authority, load_identity

UPSTREAM_CA, _UPSTREAM_KEY = new_authority("upstream")


def server_context(host, protocols=("http/1.1",), authority=(UPSTREAM_CA, _UPSTREAM_KEY)):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_identity(context, Authority(*authority).issue(host))
    context.set_alpn_protocols(protocols)
    return context


@dataclass
class Call:
    version: str
    method: str
    target: str
    headers: list
    trailers: list = field(default_factory=list)
    pieces: asyncio.Queue = field(default_factory=asyncio.Queue)
    """The request's body, then an empty piece."""
    start = send = end = None
    """Coroutines: `start(status, headers)`, `send(data)` and `end(trailers)`."""

    def all(self, name):
        return [value for key, value in self.headers if key == name]

    def header(self, name):
        return ",".join(self.all(name)) or None

    async def body(self):
        pieces = []
        while piece := await self.pieces.get():
            pieces.append(piece)
        return b"".join(pieces)

    async def reply(self, body=b"", status=200, headers=()):
        await self.start(status, [*headers, ("content-length", str(len(body)))])
        if body and self.method != "HEAD":
            await self.send(body)
        await self.end([])


async def echo(call):
    """Shows the client everything it was sent, secrets included."""
    body = (await call.body()).decode("latin-1")
    seen = {"target": call.target, "headers": dict(call.headers), "body": body}
    shown = [("x-seen", value) for value in call.all("authorization")]
    await call.reply(json.dumps(seen).encode(), headers=shown)


def git_app(root, authorization):
    """`git http-backend` for the repositories in `root`, behind that Authorization value."""

    async def app(call):
        body = await call.body()
        if call.header("authorization") != authorization:
            await call.reply(status=401, headers=[("www-authenticate", "Basic")])
            return
        path, _, query = call.target.partition("?")
        environment = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": call.header("git-protocol") or "",
            "REQUEST_METHOD": call.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": call.header("content-type") or "",
            "HTTP_CONTENT_ENCODING": call.header("content-encoding") or "",
        }
        pipe = asyncio.subprocess.PIPE
        git = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=environment, stdin=pipe, stdout=pipe
        )
        head, _, output = (await git.communicate(body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        await call.reply(output, int(headers.pop("Status", "200")[:3]), headers.items())

    return app


class Listener:
    """Runs `connected(reader, writer)` for each connection, until the context ends."""

    def __init__(self, connected, context=None, address=("127.0.0.1", 0)):
        self.connections = 0
        self.tasks = set()
        self._connected = connected
        self._context = context
        self._address = address

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, *self._address, ssl=self._context)
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    def spawn(self, work):
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def _accept(self, reader, writer):
        self.connections += 1
        self.spawn(self._serve(reader, writer))

    async def _serve(self, reader, writer):
        try:
            with contextlib.suppress(OSError, EOFError, h11.ProtocolError, H2Error):
                await self._connected(reader, writer)
        finally:
            writer.close()


class Upstream(Listener):
    def __init__(self, app=echo, context=None, address=("127.0.0.1", 0)):
        super().__init__(self._speak, context, address)
        self.app = app
        self.calls = []

    async def _speak(self, reader, writer):
        session = writer.get_extra_info("ssl_object")
        http2 = session and session.selected_alpn_protocol() == "h2"
        await (self._http2 if http2 else self._http1)(reader, writer)

    def _begin(self, call, start, send, end):
        call.start, call.send, call.end = start, send, end
        self.calls.append(call)
        return self.spawn(self._answer(call))

    async def _answer(self, call):
        with contextlib.suppress(OSError, H2Error):
            await self.app(call)

    async def _http1(self, reader, writer):
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=1 << 20)

        async def write(event):
            if writer.is_closing():
                raise BrokenPipeError
            writer.write(http.send(event))
            await writer.drain()

        while not isinstance(event := http.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(1 << 18))
            elif isinstance(event, h11.Request):
                call = Call("1.1", event.method.decode(), event.target.decode(), _text(event))
                answering = self._begin(
                    call,
                    lambda status, headers: write(
                        h11.Response(status_code=status, headers=headers)
                    ),
                    lambda data: write(h11.Data(data)),
                    lambda trailers: write(h11.EndOfMessage(headers=trailers)),
                )
            elif isinstance(event, h11.Data):
                call.pieces.put_nowait(bytes(event.data))
            else:
                call.trailers = _text(event)
                call.pieces.put_nowait(b"")
                await answering
                http.start_next_cycle()

    async def _http2(self, reader, writer):
        http = H2Connection(H2Configuration(client_side=False))
        http.initiate_connection()
        writer.write(http.data_to_send())
        calls, window_opened = {}, asyncio.Event()

        async def flush():
            if writer.is_closing():
                raise BrokenPipeError
            writer.write(http.data_to_send())
            await writer.drain()

        def begin(stream, headers):
            async def start(status, headers):
                http.send_headers(stream, [(":status", str(status)), *headers])
                await flush()

            async def send(data):
                data = memoryview(data)
                while data:
                    size = min(http.local_flow_control_window(stream), http.max_outbound_frame_size)
                    if size:
                        http.send_data(stream, bytes(data[:size]))
                        data = data[size:]
                        await flush()
                    else:
                        window_opened.clear()
                        await window_opened.wait()

            async def end(trailers):
                if trailers:
                    http.send_headers(stream, trailers, end_stream=True)
                else:
                    http.end_stream(stream)
                await flush()

            pseudo = dict(headers)
            regular = [("host", pseudo[":authority"]), *(h for h in headers if h[0][0] != ":")]
            calls[stream] = Call("2", pseudo[":method"], pseudo[":path"], regular)
            self._begin(calls[stream], start, send, end)

        while data := await reader.read(1 << 18):
            for event in http.receive_data(data):
                if isinstance(event, events.RequestReceived):
                    begin(event.stream_id, _text(event))
                elif isinstance(event, events.DataReceived) and event.data:
                    calls[event.stream_id].pieces.put_nowait(event.data)
                    http.acknowledge_received_data(len(event.data), event.stream_id)
                elif isinstance(event, events.TrailersReceived):
                    calls[event.stream_id].trailers = _text(event)
                elif isinstance(event, events.StreamEnded):
                    calls[event.stream_id].pieces.put_nowait(b"")
            window_opened.set()
            await flush()


def _text(event):
    return [(name.decode(), value.decode("latin-1")) for name, value in event.headers]
