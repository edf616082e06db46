"""Archive formats, manifests and settings."""

import json
import lzma
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.host.images.manifests import STANDARD_PATH, read_config
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.image_config import ImageConfig
from tests.support import oci
from tests.support.oci import file, layer, oci_archive

pytestmark = pytest.mark.anyio

LAYERS = [layer(file("a", "1")), layer(file("b", "22")), layer(file("a", "1"))]


async def test_every_packaging_of_an_image_has_one_digest(store, tmp_path):
    (source := tmp_path / "oci.tar").write_bytes(oci_archive(*LAYERS))
    ends = [f"oci-archive:{source}", f"docker-archive:{tmp_path}/docker.tar:tools:1"]
    subprocess.run(["skopeo", "copy", "--quiet", *ends], check=True)  # noqa: ASYNC221
    archives = [
        *(oci_archive(*LAYERS, compression=each) for each in oci.COMPRESSORS),
        *(compress(oci.docker_archive(*LAYERS)) for compress in oci.COMPRESSORS.values()),
        (tmp_path / "docker.tar").read_bytes(),
    ]
    images = [await store.import_archive(oci.chunks(archive, 1000)) for archive in archives]
    assert images == [images[0]] * len(archives)
    assert store.digests() == [images[0].digest]
    assert images[0].size_bytes == 3


async def test_settings_are_honoured_and_part_of_the_digest(store):
    async def add(**settings):
        return await store.import_archive(oci.chunks(oci_archive(*LAYERS, **settings)))

    plain = await add()
    assert (plain.user, plain.env, plain.cwd) == ("root", {"PATH": STANDARD_PATH}, "/")
    assert (await add(user="app:50")).user == "app:50"
    assert (await add(env={"PATH": "/opt", "A": "b=c"})).env == {"PATH": "/opt", "A": "b=c"}
    moved = await add(workdir="srv/./app/")
    assert moved.cwd == "/srv/app"
    assert (store.rootfs(moved.digest) / "srv/app").is_dir()
    assert len(store.digests()) == 4


async def test_an_index_yields_the_image_for_this_machine(store):
    layout = oci.Layout()
    foreign = layout.image([layer(file("foreign"))], architecture=oci.OTHER_ARCHITECTURE)
    demanding = layout.image([layer(file("demanding"))])
    demanding["platform"]["variant"] = "v9"
    index = layout.index(foreign, demanding, layout.image([layer(file("native"))]))
    image = await store.import_archive(oci.chunks(layout.archive(index, index)))
    assert (store.rootfs(image.digest) / "native").exists()


def _artifact(layout, config_kind, config, layer_kind, **fields):
    manifest = {
        "schemaVersion": 2,
        "config": {**layout.blob("", config), "mediaType": config_kind},
        "layers": [{**layout.blob("", {"about": "an image"}), "mediaType": layer_kind}],
    }
    return layout.blob("manifest.v1+json", manifest | fields)


def _referrers(layout, image):
    """What containerd, BuildKit, cosign and ORAS put beside an image."""
    usual, unknown = "application/vnd.oci.image.config.v1+json", {"os": "unknown"}
    attestation = _artifact(layout, usual, unknown, "application/vnd.in-toto+json")
    signature = _artifact(layout, usual, {}, "application/vnd.dev.cosign.simplesigning.v1+json")
    attached = _artifact(
        layout,
        "application/vnd.oci.empty.v1+json",
        {},
        "application/vnd.oci.image.layer.v1.tar",
        artifactType="application/spdx+json",
        subject=image,
    )
    subject = {"annotations": {"io.containerd.manifest.subject": image["digest"]}}
    return {
        "containerd": attestation | subject,
        "absent": {"digest": oci.digest_of(b"not exported")} | subject,
        "buildkit": attestation | {"platform": unknown | {"architecture": "unknown"}},
        "unmarked": attestation,
        "cosign": signature,
        "oras": attached,
        "index of referrers": layout.index(attached, signature),
        "empty index": layout.index(),
        "the image's own index": layout.index(signature, image),
    }


async def test_referrers_beside_an_image_are_left_out(store):
    layout = oci.Layout()
    image = layout.image(LAYERS)
    referrers = _referrers(layout, image).values()
    image["platform"]["variant"] = "v3"
    expected = await store.import_archive(oci.chunks(oci_archive(*LAYERS)))
    for entries in ([*referrers, image], [layout.index(*referrers, image), *referrers]):
        assert await store.import_archive(oci.chunks(layout.archive(*entries))) == expected


def _only_referrers():
    layout = oci.Layout()
    referrers = _referrers(layout, layout.image(LAYERS))
    del referrers["the image's own index"]
    return layout.archive(*referrers.values())


def _many_manifests():
    layout = oci.Layout()
    return layout.archive(*(_artifact(layout, "text/plain", [n], "") for n in range(33)))


def _two_images():
    layout = oci.Layout()
    return layout.archive(layout.image(LAYERS[:1]), layout.image(LAYERS[:2]))


def _nested_indexes():
    layout = oci.Layout()
    descriptor = layout.image(LAYERS)
    for _ in range(5):
        descriptor = layout.index(descriptor)
    return layout.archive(descriptor)


BAD_ARCHIVES = {
    "empty": (b"", "lists no image"),
    "text": (b"hello", "not a valid tar"),
    "a bare filesystem": (LAYERS[0], "docker save"),
    "xz": (lzma.compress(b""), "Use gzip or zstd"),
    "cut gzip": (oci.COMPRESSORS["gzip"](oci_archive(*LAYERS))[:200], "damaged"),
    "bad zstd": (oci.COMPRESSORS["zstd"](b"")[:4] + b"\xff" * 99, "damaged"),
    "deep JSON": (layer(file("index.json", "[" * 100_000)), "malformed"),
    "path as digest": (
        layer(file("index.json", json.dumps({"manifests": [{"digest": "sha256:../x"}]}))),
        "in place of a sha256 digest",
    ),
    "two images": (_two_images(), "several images"),
    "only referrers": (_only_referrers(), "only artifacts"),
    "many manifests": (_many_manifests(), "over 32 manifests"),
    "nested indexes": (_nested_indexes(), "nest over"),
    "foreign index": (oci_archive(*LAYERS, architecture="s390x"), "for 'linux/s390x'"),
    "foreign config": (oci.docker_archive(*LAYERS, architecture="s390x"), "for 'linux/s390x'"),
    "too few diff ids": (oci_archive(*LAYERS, diff_ids=[oci.digest_of(b"")]), "diff ids"),
    "high USER": (oci_archive(*LAYERS, user="2097152"), "ids up to 2097151"),
    "NUL in ENV": (oci_archive(*LAYERS, env={"A": "\0"}), "ENV"),
    "file as WORKDIR": (oci_archive(*LAYERS, workdir="/a"), "working directory"),
}


@pytest.mark.parametrize("case", BAD_ARCHIVES)
async def test_bad_archives_are_refused(refuse, case):
    archive, complaint = BAD_ARCHIVES[case]
    await refuse(archive, InvalidRequestError, complaint)


_TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
_JSON = st.recursive(
    st.none() | st.integers() | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)


@settings(database=None, deadline=None)
@given(st.dictionaries(st.sampled_from([*oci.EVERY_SETTING]), _JSON) | _JSON)
def test_any_configuration_is_usable_or_refused(section):
    try:
        _, found = read_config({**oci.image_config([]), "config": section})
    except InvalidRequestError as error:
        error.message.encode()
    else:
        assert ImageConfig.from_oci(found.config.to_oci()) == found.config
        assert found.user
        assert found.cwd.startswith("/")
        assert b"\0" not in "".join([found.user, found.cwd, *found.env.values()]).encode()
