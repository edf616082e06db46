"""Ordinary programs, with no settings."""

import pytest

from tests.support.probes import (
    ALLOWED,
    DENIED,
    ONLY_ALLOWED,
    curl,
    injecting,
    log_of,
    python,
    verdicts,
)
from tests.system.egress.forge import FORGE, LOGIN, PRIVATE_URL, PUBLIC_URL

CLIENTS = {
    "curl": 'curl -fsS "$URL"',
    "python": "python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' \"$URL\"",
    "node": "node -e 'fetch(process.argv[1]).then(r => process.exit(+!r.ok))' \"$URL\"",
}


@pytest.mark.parametrize("scheme", ["https", "http"])
def test_clients_reach_an_allowed_name_and_no_other(sandbox, internet, scheme):
    box = sandbox(ONLY_ALLOWED)
    for name, script in CLIENTS.items():
        box.sh(script, env={"URL": f"{scheme}://{ALLOWED}/{name}"})
        assert box.run("sh", "-c", script, env={"URL": f"{scheme}://{DENIED}/"}).code
    assert [each["path"] for each in internet.requests] == [f"/{name}" for name in CLIENTS]


@pytest.mark.parametrize("sudo", [False, True])
def test_clients_trust_the_sandboxes_authority(sandbox, internet, sudo):
    box = sandbox(injecting("Bearer lent-4f6a1c90"))
    for script in CLIENTS.values():
        box.sh(script, env={"URL": f"https://{ALLOWED}/"}, sudo=sudo)
    seen = [each["headers"]["authorization"] for each in internet.requests]
    assert seen == ["Bearer lent-4f6a1c90"] * len(CLIENTS)


def test_a_brokered_download_is_whole_although_the_server_hangs_up(sandbox, internet):
    size = 4_000_000

    def send_and_hang_up(peer):
        peer.recv(4096)
        peer.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (size, bytes(size)))

    url = f"https://{ALLOWED}:{internet.serve(0, send_and_hang_up, tls=True)}/"
    script = f"""
        from urllib.request import urlopen
        for _ in range(30):
            response, total = urlopen({url!r}), 0
            while piece := response.read(65536):
                total += len(piece)
            print(total)
    """
    assert python(sandbox(injecting("lent-4f6a1c90")), script).split() == [str(size)] * 30


def test_git_clones_from_an_allowed_name(sandbox, forge):
    box = sandbox({"allow": [FORGE]})
    assert box.sh(f"git clone -q {PUBLIC_URL}; cat project/name") == "latest\n"


def test_git_clones_with_a_gzipped_post_and_a_brokered_login(sandbox, forge):
    forge.calls.clear()
    box = sandbox(injecting(LOGIN, FORGE))
    assert box.sh(f"git clone -q {PRIVATE_URL}; cat project/name") == "latest\n"
    assert any(call.header("content-encoding") == "gzip" for call in forge.calls)
    assert {call.header("authorization") for call in forge.calls} == {LOGIN}


def test_git_fails_under_deny_all(sandbox, forge):
    ran = sandbox({"mode": "deny-all"}).run("git", "clone", PUBLIC_URL, timeout=60_000)
    assert ran.code == 128


def test_a_redirect_to_a_denied_name_is_refused_with_the_reason(sandbox, internet):
    box = sandbox(ONLY_ALLOWED)
    reason = f"The sandbox's network policy does not allow {DENIED}."
    assert reason in curl(box, "-L", f"https://{ALLOWED}/redirect/http://{DENIED}/").stdout
    assert (
        "access denied" in curl(box, "-L", f"https://{ALLOWED}/redirect/https://{DENIED}/").stderr
    )
    assert {each["headers"]["host"] for each in internet.requests} == {ALLOWED}
    assert {(DENIED, 80, "denied"), (DENIED, 443, "denied")} <= verdicts(box)
    assert {each["detail"] for each in log_of(box) if each["host"] == DENIED} == {reason}


def test_ssh_goes_by_name(sandbox, internet):
    greetings = []

    def greet(peer):
        peer.sendall(b"SSH-2.0-FarSide\r\n")
        greetings.append(peer.recv(100))

    port = str(internet.serve(0, greet))
    box = sandbox(ONLY_ALLOWED)
    assert "FarSide" in box.run("ssh", "-v", "-p", port, ALLOWED).stderr
    assert f"does not allow {DENIED}" in box.run("ssh", "-p", port, DENIED).stderr
    assert [each[:15] for each in greetings] == [b"SSH-2.0-OpenSSH"]
