"""The real skopeo, against registries on loopback."""

import asyncio
import base64
import itertools
import json
import random
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from pinfold.host.images import registry as client
from pinfold.host.images.registry import Reference
from pinfold.host.images.tools import ToolError
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.units import MIB
from tests.support import flaky_registry, oci
from tests.support.flaky_registry import flaky, status
from tests.system.images.support import IDS, cancel_insistently, descendants, leftovers, until

pytestmark = pytest.mark.anyio

LAYERS = [oci.layer(oci.file("a", "1")), oci.layer(oci.file("b", "2"))]


@pytest.fixture(scope="module")
def public():
    with oci.registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def private():
    with oci.registry(private=True) as registry:
        yield registry


@pytest.fixture
def silent():
    """The address of a server that accepts connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("compression", oci.COMPRESSORS)
async def test_a_pull_equals_an_import(store, public, root, compression):
    archive = oci.oci_archive(*LAYERS, compression=compression, user="app", workdir="/srv")
    lines = []
    pulled = await store.pull(public.push(archive, f"same{compression}:1"), lines.append)
    assert pulled == await store.import_archive(oci.chunks(archive))
    assert lines
    assert len(leftovers(root)) == 1


async def test_an_index_is_pulled_by_digest_for_this_machine(store, public):
    layout = oci.Layout()
    foreign = layout.image(LAYERS[:1], architecture=oci.OTHER_ARCHITECTURE)
    index = layout.index(foreign, layout.image(LAYERS))
    reference = public.push(layout.archive(index), "multi:1")
    image = await store.pull(f"{reference}@{index['digest']}", print)
    assert (store.rootfs(image.digest) / "b").exists()


@pytest.mark.parametrize("indexed", [False, True])
async def test_another_architecture_is_refused(store, public, indexed):
    layout = oci.Layout()
    foreign = layout.image(LAYERS, architecture=oci.OTHER_ARCHITECTURE)
    archive = layout.archive(layout.index(foreign) if indexed else foreign)
    with pytest.raises(InvalidRequestError, match=f"built for linux/{oci.ARCHITECTURE}"):
        await store.pull(public.push(archive, "foreign:1"), print)


async def test_a_missing_image_is_not_found(store, public, root):
    with pytest.raises(NotFoundError, match=r"absent:1.*Check the name and the tag"):
        await store.pull(f"{public.address}/absent:1", print)
    assert leftovers(root) == []


async def test_an_unreachable_registry_is_named(store):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InvalidRequestError, match="connection refused"):
            await store.pull(f"127.0.0.1:{closed.getsockname()[1]}/x509:denied", print)


@pytest.fixture(scope="module")
def blob(public):
    """The digest of a layer of the image `shaky:1`."""
    public.push(oci.oci_archive(*LAYERS, compression=""), "shaky:1")
    return oci.digest_of(LAYERS[1])


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(client, "_PATIENCE_SECONDS", 600)


@pytest.mark.parametrize("target", ["/manifests/1", "blob"])
async def test_a_pull_outlasts_a_registrys_passing_faults(
    store, public, blob, short_pauses, target
):
    faults = [status(503), status(500), status(408), flaky_registry.reset, flaky_registry.hang_up]
    faults += [flaky_registry.cut, flaky_registry.cut_without_a_length]
    # Enough to use up skopeo's own tries.
    faults += [status(429, Retry_After=0)] * 5
    lines = []
    with flaky(public, blob if target == "blob" else target, faults) as front:
        image = await store.pull(f"{front.address}/shaky:1", lines.append)
    assert not list(front.faults)
    assert (store.rootfs(image.digest) / "b").read_text() == "2"
    retries = [line for line in lines if line.startswith("Trying again in ")]
    assert "503" in retries[0]
    assert "Trying again in 0.004 s" in "".join(retries)
    assert "<html>" not in "".join(lines)


async def test_a_registry_with_a_new_blob_for_every_try_is_given_up(tmp_path, monkeypatch):
    (blobs := tmp_path / "layout/blobs").mkdir(parents=True)
    tries = []

    async def skopeo():
        assert len(tries) < 10
        tries.append(blobs / str(len(tries)))
        tries[-1].touch()
        raise ToolError("received unexpected HTTP status: 503")

    monkeypatch.setattr(client, "MAX_LAYERS", 3)
    monkeypatch.setattr(client, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(client, "time", SimpleNamespace(monotonic=lambda: 61 * len(tries)))
    registries = client.RegistryClient(ids=None, max_bytes=1, insecure_registries=())
    with pytest.raises(UnavailableError, match="is failing"):
        await registries._retry("moving:1", skopeo, tmp_path, print)
    assert len(tries) == 5


async def test_a_pull_waits_as_long_as_a_rate_limit_asks(store, public, blob, short_pauses):
    with flaky(public, blob, [status(429, Retry_After=1)]) as front:
        await store.pull(f"{front.address}/shaky:1", print)
    first, second = (when for path, when in front.requests if path.endswith(blob))
    assert second - first >= 1


@pytest.mark.parametrize(
    ("fault", "kind", "complaint"),
    [
        (status(503), UnavailableError, r"503.*The registry is failing\. Try again later"),
        (status(429, Retry_After=0), UnavailableError, "limits how much"),
        (flaky_registry.cut, UnavailableError, "keeps breaking"),
        (status(404), NotFoundError, "lacks a part"),
    ],
)
async def test_a_lasting_fault_is_named(
    store, public, blob, root, monkeypatch, fault, kind, complaint
):
    monkeypatch.setattr(client, "_PATIENCE_SECONDS", 0)
    with (
        flaky(public, blob, itertools.repeat(fault)) as front,
        pytest.raises(kind, match=complaint),
    ):
        await store.pull(f"{front.address}/shaky:1", print)
    assert leftovers(root) == []


async def test_only_the_given_credentials_are_used(store, private, tmp_path, monkeypatch):
    reference = private.push(oci.oci_archive(*LAYERS), "private:1")
    login = base64.b64encode(":".join(private.credentials).encode()).decode()
    (tmp_path / "auth.json").write_text(json.dumps({"auths": {private.address: {"auth": login}}}))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
    for credentials in (None, ("tester", "wrong password")):
        with pytest.raises(NotFoundError, match="username and password") as caught:
            await store.pull(reference, print, credentials=credentials)
        assert "wrong password" not in caught.value.message
    await store.pull(reference, print, credentials=private.credentials)


async def test_skopeo_is_unprivileged_discreet_and_gone_when_cancelled(
    store, silent, root, monkeypatch
):
    def find_skopeo():
        places = [Path(f"/proc/{pid}") for pid in descendants() - before]
        return [place for place in places if (place / "comm").read_text() == "skopeo\n"]

    monkeypatch.setenv("SERVER_SECRET", "hunter2")
    before = descendants()
    task = asyncio.create_task(store.pull(f"{silent}/a", print, credentials=("me", "hunter2")))
    (skopeo,) = await until(find_skopeo)
    status = dict(line.split(":", 1) for line in (skopeo / "status").read_text().splitlines())
    assert set(status["Uid"].split()) == set(status["Gid"].split()) == {str(IDS.base + 65535)}
    assert (int(status["CapEff"], 16), int(status["NoNewPrivs"])) == (0, 1)
    assert b"hunter2" not in (skopeo / "cmdline").read_bytes() + (skopeo / "environ").read_bytes()
    await cancel_insistently(task)
    assert not skopeo.exists()
    assert leftovers(root) == []


async def test_a_stalled_download_is_given_up(store, silent, monkeypatch):
    monkeypatch.setattr(client, "_STALL_SECONDS", 0.3)
    with pytest.raises(UnavailableError, match="sent nothing"):
        await store.pull(f"{silent}/a", print)


async def test_a_download_past_the_limit_is_not_unpacked(open_store, public, root):
    archive = oci.oci_archive(oci.layer(oci.file("noise", random.randbytes(3 * MIB))))
    lines = []
    with pytest.raises(TooLargeError, match="limit of 2M"):
        await open_store(max_bytes=2 * MIB).pull(public.push(archive, "large:1"), lines.append)
    assert not any("Unpacking" in line for line in lines)
    assert leftovers(root) == []


async def test_plain_http_needs_permission(store, public, monkeypatch):
    reference = public.push(oci.oci_archive(*LAYERS), "plain:1")
    monkeypatch.setattr(Reference, "may_skip_tls", lambda *_: False)
    with pytest.raises(InvalidRequestError, match="insecure registry"):
        await store.pull(reference, print)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("localhost/a", True),
        ("127.0.0.2:5000/a", True),
        ("lan.test:5000/a", True),
        ("lan.test/a", False),
        ("127.0.0.1.example.test/a", False),
        ("localhost.example.test/a", False),
        ("192.0.2.1/a", False),
        ("localhost:5000", False),
    ],
)
def test_who_may_skip_tls(text, allowed):
    assert Reference.parse(text).may_skip_tls(["lan.test:5000", ""]) == allowed


@pytest.mark.parametrize(
    ("text", "registry", "image"),
    [
        ("alpine:3", "", "alpine:3"),
        ("team/my_tool", "", "team/my_tool:latest"),
        ("example.test:5000/a/b:V1.0", "example.test:5000", "a/b:V1.0"),
        ("docker-daemon:alpine", "", "docker-daemon:alpine"),
    ],
)
def test_references_are_read_as_docker_reads_them(text, registry, image):
    assert Reference.parse(text) == Reference(registry, image)


@pytest.mark.parametrize(
    "text",
    [
        *["", "--help", "-a.b/c", "dir:/etc", "oci:../x", "docker://a", "/a", "a/../b"],
        *["a b", "a\n", "Alpine", "u:p@example.test/a", "a@sha256:12", "a" * 600, "a\udcff"],
    ],
)
def test_other_text_is_no_reference(text):
    with pytest.raises(InvalidRequestError, match="does not name an image"):
        Reference.parse(text)
