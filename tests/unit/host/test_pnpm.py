"""pnpm for the built-in images, from a company's mirror of the npm registry on loopback."""

import base64
import hashlib
import http.server
import json
import threading
import types

import pytest

from pinfold.host.images.builtin import download, pnpm
from pinfold.model.egress.policy import Mirror
from tests.support import oci

_LOGIN = "Bearer secret"


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.logins[self.headers["Host"].partition(":")[0]] = self.headers["Authorization"]
        status, headers = mirror.faults.pop(0) if mirror.faults else (200, {})
        if self.path.startswith("/tarballs"):  # As mirrors do, it sends the client to a store.
            status, headers = 302, {"Location": f"http://localhost:{mirror.server_port}/store"}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(mirror.tarball if self.path == "/store" else mirror.listing)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.tarball = oci.layer(oci.file("package/pnpm", "binary", mode=0o755))
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(server.tarball).digest()).decode()
        versions = {f"{pnpm.MAJOR}.9.0": {}, f"{pnpm.MAJOR}.11.0-rc.1": {}, "99.0.0": {}}
        newest = {"dist": {"tarball": f"{url}/tarballs/pnpm", "integrity": integrity}}
        server.listing = json.dumps(
            {"versions": versions | {f"{pnpm.MAJOR}.10.0": newest}}
        ).encode()
        server.registry = Mirror("npm", url, _LOGIN)
        server.faults, server.logins, server.pauses = [], {}, []
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(download, "time", types.SimpleNamespace(sleep=server.pauses.append))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_the_login_goes_to_the_mirror_alone_and_its_faults_are_waited_out(mirror, tmp_path):
    (tmp_path / "bin").mkdir()
    mirror.faults = [(503, {}), (429, {"Retry-After": "7"}), (502, {})]
    pnpm.install(mirror.registry, tmp_path)
    assert (tmp_path / "bin/pnpx").read_text() == "binary"
    assert mirror.logins == {"127.0.0.1": _LOGIN, "localhost": None}
    assert mirror.pauses == [1, 7, 4]


def test_a_changed_package_is_refused(mirror, tmp_path):
    mirror.tarball += bytes(512)
    with pytest.raises(download.DownloadError, match="damaged or forged"):
        pnpm.install(mirror.registry, tmp_path)
