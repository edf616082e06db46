"""Presets that follow mirrors, and `pinfold setup` on a company's network."""

import io
import subprocess
import zipfile

import pytest

from pinfold.model.egress.git import basic_authorization
from tests.support.api import EXTRAS
from tests.support.network import PRIVATE, PROXY_LOGIN, PROXY_URL, PUBLIC, RESOLVER
from tests.support.oci import busybox_archive
from tests.support.online import NETWORK
from tests.support.probes import ALLOWED, curl, files_with, places_with, set_policy, spellings
from tests.support.server import PINFOLD, Server

MIRROR, USER, PASSWORD = "mirror.corp.test", "builder", "mirror-6e0b93d7a1c4"
NPM_PASSWORD = "npm-92c4f7a0e1b5"
WHEEL = "greeting-1.0-py3-none-any.whl"


def test_a_preset_is_learned_from_the_image(online, sandbox):
    files = {"/bin/npm": "#!/bin/sh\necho https://npm.image.test/\n"}
    archive = busybox_archive(files=files)
    online.api.post(f"{EXTRAS}/images/import", params={"name": "own-npm"}, content=archive)
    box = sandbox({"presets": ["npm"]}, image="own-npm")
    assert box.session["networkPolicy"]["allowedDomains"] == ["npm.image.test"]
    # It has no pip, so it takes the default image's answer.
    usual = online.api.get(f"{EXTRAS}/network/presets")["presets"]
    assert set_policy(box, {"presets": ["pypi"]})["allowedDomains"] == usual["pypi"]


def test_a_sandbox_cannot_steer_a_preset(online, sandbox):
    box = sandbox({"mode": "deny-all"})
    script = """
        printf '[global]\nindex-url = https://loot.test/\n' > /etc/pip.conf
        npm config set --global registry https://loot.test/
    """
    box.sh(script, sudo=True)
    source = {"type": "snapshot", "snapshotId": box.snapshot()["id"]}
    # Whatever was learned before the edit is forgotten.
    online.restart()
    policy = {"presets": ["pypi", "npm"]}
    allowed = set_policy(box.resume(), policy)["allowedDomains"]
    assert allowed
    assert "loot.test" not in allowed
    for other in (
        box.fork(networkPolicy=policy),
        box.api.create(source=source, networkPolicy=policy),
    ):
        assert other.session["networkPolicy"]["allowedDomains"] == allowed


def _wheel():
    buffer, info = io.BytesIO(), "greeting-1.0.dist-info"
    with zipfile.ZipFile(buffer, "w") as wheel:
        wheel.writestr("greeting.py", "print('hello')")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return buffer.getvalue()


@pytest.fixture
def mirror(internet):
    pages = {
        "/pypi/simple/greeting/": f'<a href="/pypi/{WHEEL}">{WHEEL}</a>'.encode(),
        f"/pypi/{WHEEL}": _wheel(),
    }

    def answer(handler):
        known = handler.headers["Authorization"] == basic_authorization(USER, PASSWORD)
        body = pages[handler.path] if known else b""
        handler.send_response(200 if known else 401)
        handler.send_header("Content-Type", "text/html")
        handler.send_header("Content-Length", str(len(body)))
        handler.end_headers()
        handler.wfile.write(body)

    internet.dns.add(MIRROR, PRIVATE)
    internet.routes |= dict.fromkeys(pages, answer)


@pytest.fixture
def company(internet, mirror, tmp_path):
    """A server that `setup` made on a machine with a mirror and a proxy. It printed `.said`."""
    server = Server(NETWORK)
    env = {name: value for name, value in server.env.items() if "proxy" not in name.lower()} | {
        "PIP_INDEX_URL": f"https://{USER}:{PASSWORD}@{MIRROR}/pypi/simple",
        "PIP_EXTRA_INDEX_URL": f"http://{MIRROR}/open/simple",
        "PIP_CERT": str(internet.ca.path),
        "NPM_CONFIG_REGISTRY": f"https://{USER}:{NPM_PASSWORD}@{MIRROR}/npm/",
        "HTTPS_PROXY": PROXY_URL,
    }
    resolver = tmp_path / "resolv.conf"
    resolver.write_text(f"nameserver {RESOLVER}\n")
    script = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", script, resolver, *PINFOLD, "setup"]
    try:
        ran = subprocess.run(argv, env=env, capture_output=True, text=True)
        server.said = ran.stdout + ran.stderr
        assert ran.returncode == 0, server.said
        yield server.connect()
    finally:
        log = server.remove()
    assert "Traceback" not in log, log


@pytest.mark.slow
def test_setup_carries_a_private_mirror_and_a_proxy_into_sandboxes(company, internet):
    secrets = [*spellings(USER, PASSWORD), *spellings(*PROXY_LOGIN.split(":"))]
    assert f"Added an exception: sandboxes may reach {MIRROR}:443" in company.said
    assert "through the proxy" in company.said
    assert not any(secret in company.said for secret in secrets)

    box = company.api.create(image="default", networkPolicy={"presets": ["pypi", "npm"]})
    assert box.session["networkPolicy"] == {
        "mode": "custom",
        "allowedDomains": [MIRROR],
    }
    assert box.sh("pip install -q greeting; python3 -m greeting") == "hello\n"
    assert set(internet.tunnels) == {f"{MIRROR}:443", f"{MIRROR}:80"}
    box.sh("npm ping")
    logins = {e["path"].split("/")[1]: e["headers"].get("authorization") for e in internet.requests}
    assert logins == {"open": None, "npm": basic_authorization(USER, NPM_PASSWORD)}
    assert places_with(box, *secrets) == []
    assert files_with(company.home, *secrets) == []

    # The login is for reading: a sandbox cannot publish with it.
    set_policy(box, {"mode": "allow-all"})
    curl(box, "-d", "x", f"https://{MIRROR}/pypi/upload")
    assert "authorization" not in internet.requests[-1]["headers"]

    internet.dns.add("payroll.corp.test", PRIVATE)
    internet.forget()
    for place in (PRIVATE, "payroll.corp.test", f"{MIRROR}:8080"):
        assert "private address" in curl(box, f"http://{place}/").stdout
    assert curl(box, "-f", f"https://{ALLOWED}/").code == 0
    assert internet.tunnels == [f"{PUBLIC}:443"]
