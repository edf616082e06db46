"""Archives that an honest server never sends, but one that a sandbox has fooled might."""

import tarfile

import pytest

import pinfold
from pinfold.sdk.files import unpacking
from tests.support.oci import directory, entry, file, hard_link, layer, symlink


def extract(archive, destination, limit=1 << 30):
    pieces = iter([archive])
    unpacking.extract(lambda: next(pieces, b""), destination, limit=limit)


@pytest.fixture
def outside(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "victim").write_text("untouched")
    yield outside
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [
        ("victim", "untouched")
    ]
    assert (outside / "victim").stat().st_nlink == 1


ESCAPES = {
    "parent": lambda outside: [file("../outside/victim", "x")],
    "inner parent": lambda outside: [file("a/../../outside/new", "x")],
    "absolute": lambda outside: [file(f"{outside}/victim", "x")],
    "through a symlink": lambda outside: [symlink("a", str(outside)), file("a/victim", "x")],
    "directory over a symlink": lambda outside: [symlink("a", "../outside"), directory("a")],
    "hard link out": lambda outside: [hard_link("a", "../outside/victim")],
    "hard link through": lambda outside: [symlink("a", "../outside"), hard_link("b", "a/victim")],
    "hard link to a symlink": lambda outside: [
        symlink("a", "../outside/victim"),
        hard_link("b", "a"),
    ],
    "symlink as the root": lambda outside: [symlink(".", str(outside))],
    "endless header": lambda outside: [file("a", pax_headers={"comment": "x" * (2 << 20)})],
    "endless depth": lambda outside: [file("a/" * 300 + "b")],
}


@pytest.mark.parametrize("entries", ESCAPES.values(), ids=ESCAPES)
def test_escapes_are_refused(tmp_path, outside, entries):
    with pytest.raises(pinfold.PinfoldError) as raised:
        extract(layer(*entries(outside)), tmp_path / "destination")
    assert raised.value.code == "unsafe_archive"


def test_symlinks_already_in_the_destination_are_not_followed(tmp_path, outside):
    destination = tmp_path / "destination"
    extract(layer(symlink("file", "../outside/victim"), symlink("dir", "../outside")), destination)
    extract(layer(file("file", "new")), destination)
    assert not (destination / "file").is_symlink()
    with pytest.raises(pinfold.PinfoldError, match="symlink"):
        extract(layer(file("dir/victim", "new")), destination)


def test_devices_special_bits_and_absurd_times_are_dropped(tmp_path):
    device = entry("device", tarfile.CHRTYPE, devmajor=1, devminor=3)
    extract(
        layer(device, file("a", mode=0o6755, mtime=10**30), directory("b", mode=0o2000)), tmp_path
    )
    modes = {path.name: path.stat().st_mode & 0o7700 for path in tmp_path.iterdir()}
    assert modes == {"a": 0o700, "b": 0o700}


def test_a_cut_archive_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(pinfold.PinfoldError):
        extract(layer(file("file", bytes(100_000)))[:50_000], tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_size_and_count_are_limited(tmp_path, monkeypatch):
    with pytest.raises(pinfold.TooLargeError, match="1M"):
        extract(layer(file("file", bytes(2 << 20))), tmp_path, limit=1 << 20)
    monkeypatch.setattr(unpacking, "MAX_ENTRIES", 2)
    extract(layer(file("a"), file("b")), tmp_path)
    with pytest.raises(pinfold.TooLargeError, match="entries"):
        extract(layer(file("a"), file("b"), file("c")), tmp_path)
