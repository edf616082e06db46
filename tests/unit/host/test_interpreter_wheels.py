"""The code interpreter's layer takes only the wheels that were pinned, from any mirror."""

import hashlib
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from pinfold.host.images.builtin import interpreter
from pinfold.model.egress.policy import Mirror
from tests.support.wheels import empty_wheel


def test_each_pin_has_a_wheel_for_each_architecture():
    wheels = dict(map(str.split, interpreter.HASHES.read_text().splitlines()))
    for pin in (pin for pins in interpreter.PINS.values() for pin in pins):
        names = [wheels[each[-64:]] for each in interpreter.with_hashes(pin).split()[1:]]
        for machine in interpreter.MACHINES:
            assert any(name.endswith((f"{machine}.whl", "-any.whl")) for name in names), pin


def test_a_login_goes_only_over_https():
    secure, plain = (
        interpreter.index_settings(Mirror("pip", f"{scheme}://index:81/", "Basic YTpiQA=="))
        for scheme in ("https", "http")
    )
    assert secure == {"PIP_INDEX_URL": "https://a:b%40@index:81/"}
    assert plain == {"PIP_INDEX_URL": "http://index:81/", "PIP_TRUSTED_HOST": "index:81"}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A directory that pip has as its index, with settings that suit only other projects."""
    (index := tmp_path / "index").mkdir()
    (pins := tmp_path / "pins.txt").write_text("plain==2")
    (settings := tmp_path / "pip.conf").write_text(f"[install]\nuser=true\nconstraint={pins}")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=index)) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        for name, value in interpreter.index_settings(Mirror("pip", url)).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever).start()
        yield index
        server.shutdown()


def test_a_mirror_is_used_but_cannot_change_a_wheel(mirror, tmp_path, monkeypatch, capfd):
    (wheel := mirror / "plain/plain-1-py3-none-any.whl").parent.mkdir()
    wheel.write_bytes(content := empty_wheel("plain"))
    monkeypatch.setattr(interpreter, "HASHES", tmp_path / "hashes")
    interpreter.HASHES.write_text(f"{hashlib.sha256(content).hexdigest()}  {wheel.name}\n")
    interpreter.install(sys.executable, ["plain==1"], tmp_path / "kernel")
    assert (tmp_path / "kernel/plain.py").exists()

    wheel.write_bytes(content + b"\0")
    with pytest.raises(SystemExit):
        interpreter.install(sys.executable, ["plain==1"], tmp_path / "changed")
    assert "DO NOT MATCH THE HASHES" in capfd.readouterr().err
