"""A server with default settings in a home of its own, and a thin client for it."""

import http.client
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pinfold import Client
from pinfold.control.settings import settings_path, write_first_settings
from pinfold.model.home import find_server, token_path
from tests.support.server import TRY_KVM

SANDBOXES = "/v2/sandboxes"


class Installation:
    """Calls go over one kept-alive connection, so that the client's own cost stays small."""

    def __init__(self, home: Path, setup_seconds: float = 0) -> None:
        server = find_server(home)
        assert server
        self.home = home
        self.setup_seconds = setup_seconds
        self.pid = server.pid
        self._address = server.url.removeprefix("http://")
        self._connection = http.client.HTTPConnection(self._address)
        token = token_path(home, 0).read_text().strip()
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def client(self) -> Client:
        """For the SDK."""
        token = token_path(self.home, 0).read_text().strip()
        return Client(url=f"http://{self._address}", token=token)

    def call(self, method: str, path: str, **body: object) -> Any:
        """The last JSON document of the answer."""
        return self._records(method, path, body)[-1]

    def create(self, **body: object) -> Any:
        return self.call("POST", "/v3/sandboxes", **body)

    def delete(self, created: Any) -> None:
        self.call("DELETE", f"{SANDBOXES}/{created['sandbox']['name']}?deleteOrphanSnapshots=true")

    def on_session(self, created: Any, verb: str, **body: object) -> Any:
        return self.call("POST", f"{SANDBOXES}/sessions/{created['session']['id']}/{verb}", **body)

    def run(self, created: Any, *argv: str) -> str:
        path = f"{SANDBOXES}/sessions/{created['session']['id']}/cmd"
        body = {"command": argv[0], "args": argv[1:], "wait": True, "logs": True}
        records = self._records("POST", path, body)
        output = "".join(record.get("data", "") for record in records)
        if records[-1]["command"]["exitCode"]:
            raise RuntimeError(f"{argv} failed: {output}")
        return output

    def default_rootfs(self) -> Path:
        images = self.call("GET", "/pinfold/v1/images")["images"]
        digest = next(each["digest"] for each in images if each["name"] == "default")
        return self.home / "images" / digest.replace(":", "/") / "rootfs"

    def reconnect(self) -> None:
        """After a pause, in which the server may have closed the connection."""
        self._connection = http.client.HTTPConnection(self._address)

    def _records(self, method: str, path: str, body: dict[str, object]) -> list[Any]:
        # With no request under way, a readable connection is one that the server has closed.
        if (idle := self._connection.sock) and _is_readable(idle):
            self._connection.close()
        self._connection.request(method, path, json.dumps(body).encode(), self._headers)
        response = self._connection.getresponse()
        content = response.read()
        if response.status >= 400:
            raise RuntimeError(f"{method} {path}: {content.decode()}")
        return [json.loads(line) for line in content.splitlines()]


def _is_readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


@contextmanager
def installation(config: str = "") -> Iterator[Installation]:
    """`config` is added to its config.toml, and so begins with a table's name."""
    with tempfile.TemporaryDirectory(prefix="pinfold-benchmark-", dir="/var/tmp") as home:
        pinfold, env = [sys.executable, "-m", "pinfold"], {**os.environ, "PINFOLD_HOME": home}
        write_first_settings(Path(home))
        with settings_path(Path(home)).open("a") as settings:
            settings.write(f"\n[engine]\nkvm = {json.dumps(TRY_KVM)}\n\n{config}\n")
        try:
            began = time.perf_counter()
            subprocess.run([*pinfold, "setup"], env=env, stdout=subprocess.DEVNULL, check=True)
            yield Installation(Path(home), time.perf_counter() - began)
        finally:
            stop = [*pinfold, "server", "stop", "--sandboxes"]
            subprocess.run(stop, env=env, stdout=subprocess.DEVNULL, check=True)
