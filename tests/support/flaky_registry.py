"""A front for a real registry, which fails some requests as overloaded registries and CDNs do."""

import contextlib
import http.client
import http.server
import socket
import struct
import threading
import time


def status(code, body=b"<html>Page not found: access denied</html>", **headers):
    def answer(handler, content):
        handler.send_response(code)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            handler.send_header(name.replace("_", "-"), str(value))
        handler.end_headers()
        handler.wfile.write(body)

    return answer


def reset(handler, content):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(handler.connection.detach())


def hang_up(handler, content):
    """Close the connection without an answer."""


def cut(handler, content):
    handler.send_response(200)
    handler.send_header("Content-Length", str(len(content)))
    handler.end_headers()
    handler.wfile.write(content[: len(content) // 2])


def cut_without_a_length(handler, content):
    handler.send_response(200)
    handler.end_headers()
    handler.wfile.write(content[: len(content) // 2])


class _Handler(http.server.BaseHTTPRequestHandler):
    def handle(self):
        # Clients try TLS first.
        if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
            self.connection.recv(1 << 16)
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def do_GET(self):
        front = self.server
        front.requests.append((self.path, time.monotonic()))
        with contextlib.closing(http.client.HTTPConnection(front.registry)) as upstream:
            accepted = ", ".join(self.headers.get_all("Accept", ["*/*"]))
            upstream.request("GET", self.path, headers={"Accept": accepted})
            response = upstream.getresponse()
            content = response.read()
        usual = status(response.status, content, Content_Type=response.headers["Content-Type"])
        is_target = self.path.endswith(front.target)
        (next(front.faults, usual) if is_target else usual)(self, content)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def flaky(registry, target, faults):
    """Answer the requests whose path ends in `target` with `faults`, until those run out."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as front:
        front.registry, front.target, front.faults = registry.address, target, iter(faults)
        front.address, front.requests = f"127.0.0.1:{front.server_port}", []
        threading.Thread(target=front.serve_forever, args=(0.01,)).start()
        try:
            yield front
        finally:
            front.shutdown()
