"""Hostile layers and archives change nothing but their own image, at a bounded cost."""

import gzip
import json
import os
import tarfile

import pytest

from pinfold.host.images import limits
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.units import MIB
from tests.support import oci
from tests.support.oci import directory, entry, file, hard_link, layer, oci_archive, symlink
from tests.system.images.support import apply_layers_on_small_budgets, listing

pytestmark = pytest.mark.anyio


@pytest.fixture
def outside(tmp_path):
    """A host directory that only confinement protects: its modes let anyone in."""
    path = tmp_path / "outside"
    path.mkdir()
    (path / "secret").write_text("secret")
    path.chmod(0o777)
    (path / "secret").chmod(0o666)
    before = (path / "secret").stat()
    yield path
    assert listing(path) == ["secret"]
    assert (path / "secret").stat().st_ctime_ns == before.st_ctime_ns


async def test_absolute_names_start_at_the_image_root(unpack, outside):
    tree = await unpack(layer(file(f"{outside}/planted", "x")))
    assert (tree / outside.relative_to("/") / "planted").read_text() == "x"


@pytest.mark.parametrize("prefix", ["", "../" * 20])
async def test_symlinks_lead_nowhere_but_into_the_image(unpack, outside, prefix):
    tree = await unpack(
        layer(
            symlink("door", f"{prefix}{outside}"),
            file("door/planted", "x"),
            symlink("window", f"{prefix}{outside}/secret", uid=9),
        ),
        layer(file("window", "x"), file("door/.wh.secret")),
    )
    assert (tree / outside.relative_to("/") / "planted").read_text() == "x"


async def test_hard_links_cannot_reach_host_files(refuse, outside):
    for entries in (
        [hard_link("loot", f"{outside}/secret")],
        [symlink("door", str(outside)), hard_link("loot", "door/secret")],
    ):
        await refuse(oci_archive(layer(*entries)), InvalidRequestError, "'loot'.*No such file")


async def test_devices_are_left_out(unpack):
    tree = await unpack(
        layer(
            entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
            entry("disk", tarfile.BLKTYPE, devmajor=7),
            # An overlay's whiteout, which the kernel lets anyone make.
            entry("whiteout", tarfile.CHRTYPE),
        )
    )
    assert listing(tree) == []


async def test_overlay_and_privileged_attributes_are_left_out(unpack):
    names = ["trusted.overlay.opaque", "user.overlay.redirect", "security.selinux", "user.fine"]
    tree = await unpack(layer(directory("d", xattrs=dict.fromkeys(names, b"y"))))
    assert [name for name in os.listxattr(tree / "d") if os.getxattr(tree / "d", name) == b"y"] == [
        "user.fine"
    ]


def _raw(kind, size, content=b""):
    header = tarfile.TarInfo("raw")
    header.type, header.size = kind, size
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


BAD_LAYERS = {
    "dots": (layer(file("a/../../x")), r"contains '\.\.'"),
    "dots in a hard link": (layer(hard_link("x", "../y")), r"contains '\.\.'"),
    "whiteout of the parent": (layer(file("a/.wh...")), "must name a file"),
    "file as the root": (layer(file(".")), "root must be a directory"),
    "symlink loop": (layer(symlink("a", "a"), file("a/x")), "levels of symbolic links"),
    "below a file": (layer(file("\udcff"), file("\udcff/x")), "Not a directory"),
    "deeper than PATH_MAX": (
        layer(symlink("a", "d/" * 1500), file("a/" + "d/" * 1500 + "x")),
        "too long",
    ),
    "NUL in a name": (layer(file("a\0" + "b" * 200)), "NUL"),
    "bad capability": (layer(file("a", xattrs={"security.capability": b"x"})), "Invalid argument"),
    "sparse file": (_raw(tarfile.GNUTYPE_SPARSE, 0), "sparse"),
    "negative size": (_raw(tarfile.REGTYPE, -512), "negative size"),
    "unknown type": (_raw(b"V", 0), "unknown"),
    "damaged pax header": (_raw(tarfile.XHDTYPE, 6, b"0 a=b\n"), "extended header"),
    "damaged second header": (_raw(tarfile.REGTYPE, 0) + b"x" * 512, "not a valid tar"),
    "cut short": (_raw(tarfile.REGTYPE, 1 << 40), "cut short"),
}


@pytest.mark.parametrize("case", BAD_LAYERS)
async def test_bad_layers_are_refused(refuse, case):
    content, complaint = BAD_LAYERS[case]
    await refuse(oci_archive(content), InvalidRequestError, complaint)


BOMBS = {
    "gzip": (lambda: oci_archive(layer(file("a", bytes(20 * MIB)))), "limit of 16M"),
    "zstd": (lambda: oci_archive(layer(file("a", bytes(20 * MIB))), compression="zstd"), "16M"),
    "over layers": (lambda: oci_archive(*[layer(file("a", bytes(6 * MIB)))] * 3), "16M"),
    "after the tar's end": (lambda: oci_archive(layer() + bytes(20 * MIB)), "16M"),
    "in the archive": (lambda: gzip.compress(layer(file("a", bytes(20 * MIB))), 1), "16M"),
    "one header": (lambda: oci_archive(_raw(tarfile.XHDTYPE, 1 << 33)), "of headers"),
    "chained headers": (lambda: oci_archive(_raw(tarfile.XHDTYPE, 0) * 3000), "of headers"),
    "layers": (lambda: oci_archive(*[layer()] * (limits.MAX_LAYERS + 1)), "256 layers"),
    "archive entries": (lambda: layer(*[directory("a")] * 5000), "4096 entries"),
    "manifest": (lambda: layer(file("index.json", b"{}" + b" " * 5 * MIB)), "over 4M"),
    "environment": (lambda: oci_archive(layer(), env={"A": "x" * (MIB // 4)}), "ENV is over"),
    "configuration": (lambda: oci_archive(layer(), env={"A": "x" * MIB}), "over 512K"),
}


@pytest.mark.parametrize("case", BOMBS)
async def test_bombs_are_refused(refuse, case):
    make, complaint = BOMBS[case]
    await refuse(make(), TooLargeError, complaint)


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ([file("a")] * 101, "entries"),
        ([file("implied/" * 101 + "a")], "entries"),
        ([symlink("a", ("d" * 200 + "/../") * 20), *[file("a/" * 39 + "f")] * 20], "paths add up"),
    ],
)
async def test_the_work_of_unpacking_is_bounded(refuse, monkeypatch, entries, complaint):
    monkeypatch.setattr("pinfold.host.images.unpack.apply_layers", apply_layers_on_small_budgets)
    await refuse(oci_archive(layer(*entries)), TooLargeError, complaint)


async def test_an_image_cannot_claim_the_layers_of_another(store, refuse):
    honest, forged = layer(file("program", "honest")), layer(file("program", "forged"))
    forgery = oci_archive(forged, diff_ids=[oci.digest_of(honest)])
    await refuse(forgery, InvalidRequestError, "forged")
    await store.import_archive(oci.chunks(oci_archive(honest)))
    # Nor does the forgery earn access to the honest image, once that is here.
    await refuse(forgery, InvalidRequestError, "forged")


@pytest.mark.parametrize("position", range(3), ids=["config", "layer", "manifest"])
async def test_every_blob_must_match_its_digest(refuse, position):
    layout = oci.Layout()
    manifest = layout.image([layer(file("a"))])
    digest = list(layout.blobs)[position]
    # Changes that leave the meaning, and so the diff id, as it was.
    layout.blobs[digest] += gzip.compress(b"") if position == 1 else b" "
    await refuse(layout.archive(manifest), InvalidRequestError, "forged")


@pytest.mark.parametrize("through_symlink", [False, True])
async def test_a_manifest_cannot_name_a_host_file(refuse, tmp_path, through_symlink):
    content = layer(file("secret"))
    (host_file := tmp_path / "layer.tar").write_bytes(content)
    name = "link" if through_symlink else str(host_file)
    archive = layer(
        symlink("link", str(host_file)),
        file("config", json.dumps(oci.image_config([content]))),
        file("manifest.json", json.dumps([{"Config": "config", "Layers": [name]}])),
    )
    await refuse(archive, InvalidRequestError, "does not contain")
