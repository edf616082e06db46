"""A brokered secret reaches its server, and nothing else."""

import gzip
import io
import json
import tarfile

import pytest
import zstandard

from tests.support.api import EXTRAS, SANDBOXES, SNAPSHOTS
from tests.support.probes import ALLOWED, DENIED, curl, files_with, injecting, places_with

SECRET = "sk-3b9e61d04c7fa285"
POLICY = injecting(f"Bearer {SECRET}")
AUTHORITY = "/usr/local/share/ca-certificates/vercel-proxy-ca.crt"


@pytest.fixture
def brokers(internet):
    """Asserts that a sandbox's request gains the secret, and that its echo does not return."""

    def check(box):
        internet.requests.clear()
        ran = curl(box, "-fi", "-H", "Authorization: placeholder", f"https://{ALLOWED}/")
        assert ran.code == 0, ran
        assert [each["headers"]["authorization"] for each in internet.requests] == [
            f"Bearer {SECRET}"
        ]
        assert "authorization" in ran.stdout
        assert SECRET not in ran.stdout

    return check


def test_root_finds_it_nowhere_inside(sandbox, brokers):
    box = sandbox(POLICY)
    brokers(box)
    box.sh(f"curl -fsS -D headers -o body https://{ALLOWED}/")
    assert places_with(box, SECRET) == []


def test_the_search_finds_what_is_there(sandbox):
    box = sandbox()
    box.write("/var/tmp/planted", b"planted-71c2")
    box.start("sleep", "600", env={"PLANTED": "planted-71c2"})
    names = {place.rpartition("/")[2] for place in places_with(box, "planted-71c2")}
    assert {"planted", "environ"} <= names


def test_it_goes_only_to_its_domain_over_tls(sandbox, internet):
    box = sandbox({"allow": POLICY["allow"] | {DENIED: []}})
    curl(box, f"http://{ALLOWED}/")
    curl(box, "-L", f"https://{ALLOWED}/redirect/https://{DENIED}/")
    given = [each["path"] for each in internet.requests if SECRET in json.dumps(each)]
    assert given == [f"/redirect/https://{DENIED}/"]
    assert internet.requests[-1]["headers"]["host"] == DENIED


def test_it_is_in_no_response_and_no_file(online, sandbox, brokers):
    box, api = sandbox(POLICY), online.api
    brokers(box)
    extras = f"{EXTRAS}/sandboxes/{box.name}/network"
    paths = [SANDBOXES, box.path, box.session_path, f"{box.session_path}/cmd"]
    answers = [box.full, *map(api.get, [*paths, f"{extras}/log", f"{extras}/suggestion"])]
    answers += [api.post(f"{box.session_path}/network-policy", POLICY)]
    answers += [api.patch(box.path, {"networkPolicy": POLICY}), box.fork().full]
    answers += [box.snapshot(), api.get(SNAPSHOTS)]
    assert SECRET not in json.dumps(answers)
    # Through the server's own mounts, where the volumes and so the snapshots are.
    home = f"/proc/{online.pid}/root{online.home}"
    assert files_with(home, SECRET) == []
    assert any("/catalog/" in path for path in files_with(online.home / "catalog", box.name))


def test_it_is_in_no_export(online, sandbox):
    # A microVM's whole disk is in the archive, and is unpacked in memory here.
    box = sandbox(POLICY, image="tiny", resources={"diskBytes": 64 << 20})
    box.sh("echo kept-52e8 > note")
    archive = online.api.request("GET", f"{EXTRAS}/snapshots/{box.snapshot()['id']}/export").content
    contents = b"".join(_unpacked(archive))
    assert b"kept-52e8" in contents
    assert SECRET.encode() not in contents
    assert b"PRIVATE KEY" not in contents


def _unpacked(data):
    """It, and everything within it, however deeply packed."""
    yield data
    if data.startswith(b"\x28\xb5\x2f\xfd"):
        yield from _unpacked(zstandard.ZstdDecompressor().stream_reader(data).read())
    elif data.startswith(b"\x1f\x8b"):
        yield from _unpacked(gzip.decompress(data))
    elif data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                yield from _unpacked(archive.extractfile(member).read())


def test_it_outlasts_a_stop_a_fork_and_a_restart(online, sandbox, brokers):
    box = sandbox(POLICY)
    authority = box.read(AUTHORITY)
    box.stop()
    brokers(box.resume())
    assert box.read(AUTHORITY) == authority

    fork = box.fork()
    brokers(fork)
    assert fork.read(AUTHORITY) != authority
    assert authority not in fork.read("/etc/ssl/certs/ca-certificates.crt")

    fork.stop()
    online.restart()
    brokers(box)
    brokers(fork.resume())
