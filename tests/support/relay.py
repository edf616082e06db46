"""A TCP relay on loopback that stands for a bad network between a client and the real server."""

import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _Connection)
        upstream = urlsplit(upstream_url)
        self.upstream = upstream.hostname, upstream.port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.cut_after = None
        """Cut each connection once it has carried this many bytes to the client."""
        self.lose_answers_to = []
        """The next request that holds the first of these is delivered, and its answer is lost."""
        self.canned_answers = []
        """The next requests are not delivered, and get these."""
        self.cuts = 0
        self.sent = bytearray()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    doomed = False

    def handle(self):
        with socket.create_connection(self.server.upstream) as upstream, suppress(OSError):
            threading.Thread(target=self.carry_requests, args=(upstream,), daemon=True).start()
            try:
                self.carry_answers(upstream)
            finally:
                self.request.shutdown(socket.SHUT_RDWR)
                upstream.shutdown(socket.SHUT_RDWR)

    def carry_requests(self, upstream):
        relay = self.server
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                relay.sent += data
                if relay.canned_answers:
                    self.request.sendall(relay.canned_answers.pop(0))
                    while self.request.recv(1 << 16):
                        pass
                    break
                if relay.lose_answers_to and relay.lose_answers_to[0] in data:
                    relay.lose_answers_to.pop(0)
                    self.doomed = True
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def carry_answers(self, upstream):
        relay, carried = self.server, 0
        while data := upstream.recv(1 << 16):
            room = len(data) if relay.cut_after is None else max(0, relay.cut_after - carried)
            if self.doomed or room < len(data):
                relay.cuts += 1
                self.request.sendall(b"" if self.doomed else data[:room])
                return
            self.request.sendall(data)
            carried += len(data)


def answer(status, body=b"", *headers):
    lines = [f"HTTP/1.1 {status} X", f"Content-Length: {len(body)}", "Connection: close", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body
