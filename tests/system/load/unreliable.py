"""A client that drops some of its own connections, and repeats each call until it has an answer.

It is http.client, because httpx would take a third of the processor that the server needs.
"""

import http.client
import json
import socket
import struct
import time

from tests.support.api import SANDBOXES, tar_of, text_of

_DROPPED_SHARE = 0.03
_PATIENCE_S = 180
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class RefusedError(Exception):
    def __init__(self, status, error, *, repeated):
        super().__init__(f"{status} {error['code']}: {error['message']}")
        self.status, self.code = status, error["code"]
        self.repeated = repeated
        """Whether an earlier try may have been carried out."""


class Client:
    """For one thread. `tally(event)` is told of each request and of each that had no answer."""

    def __init__(self, server, tally):
        address = server.url.removeprefix("http://")
        self._connection = http.client.HTTPConnection(address, timeout=_PATIENCE_S)
        self._authorization = f"Bearer {server.token}"
        self._tally = tally
        self.chance = None
        """A `random.Random`, which each lifecycle replaces with its own."""

    def close(self):
        self._connection.close()

    def call(self, method, path, **body):
        return json.loads(self.send(method, path, json.dumps(body).encode()))

    def send(self, method, path, content, *, kind="application/json"):
        headers = {"Authorization": self._authorization, "Content-Type": kind}
        headers["Content-Length"] = str(len(content))
        request, repeated = (method, path, content, headers), False
        drop = self.chance.random() < _DROPPED_SHARE and self.chance.random()
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            try:
                if drop:
                    moment, drop, repeated = drop, None, True
                    self._drop(moment, *request)
                self._connection.request(*request)
                response = self._connection.getresponse()
                answer = response.read()
            except ConnectionRefusedError:
                self.close()
                time.sleep(0.2)
                continue
            except (ConnectionError, http.client.HTTPException):
                self._tally("requests cut off")
                self.close()
                repeated = True
                continue
            self._tally("requests")
            if response.status < 400:
                return answer
            error = json.loads(answer)["error"]
            if response.status == 429:
                self._tally("429s")
                time.sleep(int(response.headers["Retry-After"]))
            elif response.status == 503 and "gateway stopped" in error["message"]:
                self._tally("503s for want of a gateway")
            else:
                raise RefusedError(response.status, error, repeated=repeated)
        raise TimeoutError(f"{method} {path} had no answer in {_PATIENCE_S} s")

    def _drop(self, moment, method, path, content, headers):
        """Within the body, while the server works, or within the answer."""
        self._tally("connections dropped")
        sent = content[: len(content) // 2] if moment < 0.25 else content
        self._connection.request(method, path, sent, headers)
        self._connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        if moment < 0.75:
            time.sleep(moment % 0.25)
        else:
            self._connection.sock.recv(1)
        self.close()


class Sandbox:
    """Every call here is safe to repeat."""

    def __init__(self, client, name, route="/v3/sandboxes", **body):
        self._client, self._name, self._path = client, name, f"{SANDBOXES}/{name}"
        try:
            self._take(client.call("POST", route, name=name, **body))
        except RefusedError as error:
            if not (error.code == "name_taken" and error.repeated):
                raise
            self._take(client.call("GET", self._path))

    def _take(self, full):
        self._session = f"{SANDBOXES}/sessions/{full['session']['id']}"

    def status(self):
        return self._client.call("GET", self._path)["sandbox"]["status"]

    def run(self, script, **body):
        """Its exit code and output."""
        body |= {"command": "sh", "args": ["-c", script], "wait": True, "logs": True}
        answer = self._client.send("POST", f"{self._session}/cmd", json.dumps(body).encode())
        records = [json.loads(line) for line in answer.splitlines()]
        output = text_of(records, "stdout") + text_of(records, "stderr")
        return records[-1]["command"]["exitCode"], output

    def start(self, script):
        self._client.call("POST", f"{self._session}/cmd", command="sh", args=["-c", script])

    def write(self, directory, name, content):
        path, archive = f"{self._session}/fs/write?cwd={directory}", tar_of({name: content})
        self._client.send("POST", path, archive, kind="application/gzip")

    def read(self, path):
        body = json.dumps({"path": path}).encode()
        return self._client.send("POST", f"{self._session}/fs/read", body)

    def stop(self):
        self._client.call("POST", f"{self._session}/stop")

    def resume(self):
        self._take(self._client.call("GET", f"{self._path}?resume=true"))

    def snapshot(self):
        return self._client.call("POST", f"{self._session}/snapshot", stop=False)["snapshot"]["id"]

    def fork(self):
        return Sandbox(self._client, f"{self._name}-fork", f"{self._path}/fork", live=True)

    def delete(self):
        try:
            self._client.call("DELETE", f"{self._path}?deleteOrphanSnapshots=true")
        except RefusedError as error:
            if not (error.status == 404 and error.repeated):
                raise
