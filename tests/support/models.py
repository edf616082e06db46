"""A scripted language model behind real HTTP, in the formats of OpenAI, Anthropic and Google.

    script = in_order(Reply("Looking.", Call("bash", command="ls")), Reply("Done."))
    with ScriptedModel(script) as model:
        ...  # Anthropic's and Google's base URL is model.url, and OpenAI's model.url + "/v1".
        assert "README" in model.requests[-1].results[0]

A script is a function from a `Request` to a `Reply` or a `Failure`. In the made-up internet, use
`internet.serve(port, model.handle, tls=True)` or `internet.routes[path] = model.answer`.

A request whose pictures or PDFs the real provider would refuse never reaches the script. It is
answered with an error, and goes into `model.refused`.
"""

import contextlib
import http.server
import json
import threading
from dataclasses import dataclass

from tests.support import model_attachments, model_formats


class Call:
    def __init__(self, name, /, **arguments):
        self.name, self.arguments = name, arguments


class Reply:
    """`cut` ends the stream halfway: "reset" drops the connection, and "clean" closes the body.

    Calls get the ids call_0, call_1... in every reply, as some providers repeat them. A client
    that needs them unique, as Claude Code does, needs `ScriptedModel(unique_ids=True)`.
    """

    def __init__(self, text="", *calls, cut=None, out_of_tokens=False):
        self.text, self.calls, self.cut, self.out_of_tokens = text, calls, cut, out_of_tokens


@dataclass
class Failure:
    status: int
    message: str = "The script says no."
    retry_after: int | None = None
    code: str = "api_error"


class Request:
    """`turns` are (role, text) in any format, with the roles user, assistant and tool."""

    def __init__(self, path, headers, raw):
        self.path, self.size, self.body = path, len(raw), json.loads(raw)
        self.headers = {name.lower(): value for name, value in headers.items()}
        self.format = model_formats.for_path(path)
        self.system, self.tools, self.turns = self.format.read(self.body)
        self.attachments = list(model_attachments.find(self.body))

    @property
    def tokens(self):
        text = self.size - sum(len(each.encoded) for each in self.attachments)
        return text // 4 + sum(each.tokens for each in self.attachments)

    def texts(self, role):
        return [text for who, text in self.turns if who == role]

    @property
    def results(self):
        return self.texts("tool")

    @property
    def step(self):
        """How many replies the conversation has had."""
        return len(self.texts("assistant"))


def in_order(*replies):
    """Goes by the conversation, so a repeated request gets the same reply. The last one repeats.

    A reply may be a script itself.
    """

    def script(request):
        reply = replies[min(request.step, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return script


class ScriptedModel:
    def __init__(self, script=None, *, unique_ids=False):
        self.script = script
        self.requests, self.refused = [], []
        self._unique_ids = unique_ids

    def __enter__(self):
        self._server = http.server.ThreadingHTTPServer(
            ("127.0.0.1", 0), lambda peer, *_: self.handle(peer)
        )
        self._server.block_on_close = False
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def handle(self, peer):
        """Serve one connection."""
        with contextlib.suppress(OSError):
            _Handler(peer, ("", 0), self)

    def answer(self, handler):
        """Answer the request of a `BaseHTTPRequestHandler`."""
        raw = _body(handler)
        if raw is None:
            handler.close_connection = True
            return
        if handler.path.partition("?")[0].endswith("/count_tokens"):
            _send(handler, 200, {"input_tokens": len(raw) // 4})
            return
        if handler.command != "POST" or not model_formats.for_path(handler.path):
            _send(handler, 404, {"error": {"type": "not_found_error", "message": "No such path."}})
            return
        request = Request(handler.path, handler.headers, raw)
        reply = self._reply(request)
        if isinstance(reply, Failure):
            error = {"type": reply.code, "code": reply.code, "message": reply.message}
            wait = {} if reply.retry_after is None else {"Retry-After": reply.retry_after}
            _send(handler, reply.status, {"type": "error", "error": error}, wait)
            return
        prefix = f"call_{len(self.requests)}" if self._unique_ids else "call"
        calls = [(f"{prefix}_{n}", call) for n, call in enumerate(reply.calls)]
        if request.body.get("stream") or "alt=sse" in request.path:
            _stream(handler, list(request.format.stream(request, reply, calls)), reply.cut)
        else:
            _send(handler, 200, request.format.whole(request, reply, calls))

    def _reply(self, request):
        try:
            model_attachments.check(request)
        except model_attachments.RefusedError as error:
            self.refused.append(error.message)
            return Failure(error.status, error.message, code="invalid_request_error")
        self.requests.append(request)
        return self.script(request)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.server.answer(self)

    do_GET = do_HEAD = do_POST = answer  # noqa: N815

    def log_message(self, *_):
        pass


def _body(handler):
    """None if the client died while it was sending."""
    if handler.headers["Transfer-Encoding"] != "chunked":
        size = int(handler.headers["Content-Length"] or 0)
        return body if len(body := handler.rfile.read(size)) == size else None
    body = b""
    while size := int(handler.rfile.readline(), 16):
        body += handler.rfile.read(size + 2)[:-2]
    handler.rfile.readline()
    return body


def _begin(handler, status, headers):
    handler.send_response(status)
    for name, value in headers.items():
        handler.send_header(name, str(value))
    handler.end_headers()


def _send(handler, status, document, headers=None):
    body = json.dumps(document).encode()
    usual = {"Content-Type": "application/json", "Content-Length": len(body)}
    _begin(handler, status, usual | (headers or {}))
    if handler.command != "HEAD":
        handler.wfile.write(body)


def _stream(handler, events, cut):
    _begin(handler, 200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
    for event in events[: len(events) // 2] if cut else events:
        name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
        data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        handler.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
    if cut == "reset":
        handler.close_connection = True
    else:
        handler.wfile.write(b"0\r\n\r\n")
