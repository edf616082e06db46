"""An image leaves whole, as an archive or through a real registry."""

import asyncio
import io
import json
import os
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest

from pinfold.host.images import registry as client
from pinfold.host.images.registry import Reference
from pinfold.model.errors import InvalidRequestError, UnavailableError
from tests.support import oci
from tests.support.buildah import Buildah
from tests.system.images.support import cancel_insistently, descendants, leftovers, until

pytestmark = pytest.mark.anyio

CAPABILITY = bytes.fromhex("0100000200200000000000000000000000000000")
LAYERS = [
    oci.layer(oci.file("gone"), oci.directory("srv", mode=0o2750, uid=7, gid=70000)),
    oci.layer(
        oci.file(".wh.gone"),
        oci.file("srv/" + "long" * 40, "data", xattrs={"user.rsync.%stat": b"\xff"}),
        oci.file("ping", "x", mode=0o4755, xattrs={"security.capability": CAPABILITY}),
        oci.hard_link("pong", "ping"),
        oci.symlink("link", "/nowhere"),
    ),
]


@pytest.fixture
async def image(store):
    config = oci.image_config(LAYERS) | {"author": "Ann", "config": oci.EVERY_SETTING}
    return await store.import_archive(oci.chunks(oci.oci_archive(*LAYERS, config=config)))


@pytest.fixture
async def archive(store, image, tmp_path):
    chunks = [chunk async for chunk in store.export_archive(image.digest, "team/app")]
    (tmp_path / "app.tar").write_bytes(b"".join(chunks))
    return tmp_path / "app.tar"


def described(store, image):
    tree, files = store.rootfs(image.digest), {}
    for path in tree.rglob("*"):
        status, names = path.lstat(), os.listxattr(path, follow_symlinks=False)
        files[path.relative_to(tree)] = (
            (status.st_mode, status.st_uid, status.st_gid, status.st_mtime, status.st_nlink),
            {name: os.getxattr(path, name) for name in names},
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
    return image.config, image.user, image.env, image.cwd, image.size_bytes, files


def skopeo(*arguments):
    return subprocess.check_output(["skopeo", *arguments])


async def test_an_import_keeps_the_whole_configuration(open_store, image):
    assert (image.config.to_oci(), image.config.author) == (oci.EVERY_SETTING, "Ann")
    assert open_store().get(image.digest) == image


async def test_an_export_is_imported_as_the_same_image(store, image, archive):
    again = await store.import_archive(oci.chunks(archive.read_bytes()))
    assert described(store, again) == described(store, image)
    chunks = [chunk async for chunk in store.export_archive(again.digest, "team/app")]
    assert b"".join(chunks) == archive.read_bytes()


@pytest.mark.parametrize("source", ["oci-archive:{}:team/app", "docker-archive:{}:team/app:latest"])
async def test_skopeo_reads_an_export_in_either_form(archive, tmp_path, source):
    skopeo("copy", source.format(archive), f"dir:{tmp_path}/copy")
    config = json.loads(skopeo("inspect", "--config", "--raw", f"dir:{tmp_path}/copy"))
    assert (config["config"], config["author"]) == (oci.EVERY_SETTING, "Ann")


@pytest.mark.slow
async def test_buildah_reads_an_export(archive, tmp_path):
    buildah = await asyncio.to_thread(Buildah, tmp_path / "buildah")
    buildah.load("app", archive.read_bytes())
    config, [layer] = buildah.image("app")
    assert config["config"]["Entrypoint"] == ["/serve"]
    with tarfile.open(fileobj=io.BytesIO(layer)) as files:
        assert "srv/" + "long" * 40 in files.getnames()


async def test_holes_are_filled_and_a_name_that_means_deletion_is_refused(store, image):
    async def exported():
        return b"".join([chunk async for chunk in store.export_archive(image.digest, "a")])

    with (store.rootfs(image.digest) / "holes").open("wb") as file:
        file.truncate(1 << 20)
    again = await store.import_archive(oci.chunks(await exported()))
    assert (store.rootfs(again.digest) / "holes").read_bytes() == bytes(1 << 20)
    (store.rootfs(image.digest) / "srv/.wh.a").touch()
    with pytest.raises(InvalidRequestError, match=r"'srv/\.wh\.a'"):
        await exported()


async def test_a_push_needs_its_login_and_is_pulled_as_the_same_image(store, image, root):
    with oci.registry(private=True) as registry:
        reference = f"{registry.address}/team/app:1"
        for credentials in (None, ("tester", "wrong password")):
            with pytest.raises(InvalidRequestError, match="may write to it") as caught:
                await store.push(image.digest, reference, print, credentials=credentials)
            assert "wrong password" not in caught.value.message
        login = {"credentials": registry.credentials}
        digest = await store.push(image.digest, reference, print, **login)
        assert len(leftovers(root)) == 1
        pulled = await store.pull(f"{reference}@{digest}", print, **login)
    assert described(store, pulled) == described(store, image)


async def test_a_push_over_plain_http_needs_permission(store, image, monkeypatch):
    monkeypatch.setattr(Reference, "may_skip_tls", lambda *_: False)
    with oci.registry() as registry, pytest.raises(InvalidRequestError, match="insecure registry"):
        await store.push(image.digest, f"{registry.address}/app", print)


@pytest.mark.parametrize("reference", ["team/app", f"localhost/app@sha256:{'0' * 64}"])
def test_a_push_names_its_registry_and_no_digest(reference):
    with pytest.raises(InvalidRequestError, match="Name the registry"):
        Reference.parse_destination(reference)


async def test_a_push_is_discreet_and_ends_when_cancelled_or_stalled(
    store, image, root, monkeypatch
):
    def find_skopeo():
        places = [Path(f"/proc/{pid}") for pid in descendants() - before]
        return [place for place in places if (place / "comm").read_text() == "skopeo\n"]

    with socket.create_server(("127.0.0.1", 0)) as silent:
        reference, before = f"127.0.0.1:{silent.getsockname()[1]}/a", descendants()
        pushing = store.push(image.digest, reference, print, credentials=("me", "hunter2"))
        task = asyncio.create_task(pushing)
        (process,) = await until(lambda: list(root.glob("work/*/auth.json")) and find_skopeo())
        assert "Uid:\t0" not in (process / "status").read_text()
        visible = (process / "cmdline").read_bytes() + (process / "environ").read_bytes()
        assert b"hunter2" not in visible
        await cancel_insistently(task)
        assert not process.exists()
        monkeypatch.setattr(client, "_STALL_SECONDS", 0.3)
        with pytest.raises(UnavailableError, match="took over"):
            await store.push(image.digest, reference, print)
    assert len(leftovers(root)) == 1
