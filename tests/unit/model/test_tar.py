"""The tar codec, held against the standard library's."""

import io
import os
import tarfile

import pytest

from pinfold.model.io import tar

FIELDS = [
    {"name": "plain", "mtime": 5},
    {"name": "a/" * 70 + "long"},
    {"name": "é\udcff"},
    {"name": "link", "type": tarfile.SYMTYPE, "linkname": "b" * 200},
    {"name": "old", "mtime": -5},
    {"name": "far", "mtime": 10**20, "uid": 1 << 40, "gid": -2},
]


def archive(*members, form=tarfile.PAX_FORMAT):
    blocks = b""
    for fields in members:
        info = tarfile.TarInfo()
        for name, value in fields.items():
            setattr(info, name, value)
        blocks += info.tobuf(form) + b"x" * info.size + tar.padding(info.size)
    return blocks + tar.END


def read(data, **options):
    return list(tar.Reader(io.BytesIO(data).read, **options))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_it_reads_what_tarfile_reads(form):
    data = archive(*FIELDS, {"name": "data", "size": 700}, form=form)
    with tarfile.open(fileobj=io.BytesIO(data)) as theirs:
        expected = [(m.name, m.linkname, m.uid, m.gid, m.mtime, m.size) for m in theirs]
    assert expected == [
        (os.fsdecode(h.path), os.fsdecode(h.link), h.uid, h.gid, h.mtime_ns // 10**9, h.size)
        for h in read(data)
    ]


@pytest.mark.parametrize(("mtime", "ns"), [(1.5, 15 * 10**8), (-0.25, -25 * 10**7), (1e-07, 100)])
def test_a_time_may_have_a_fraction(mtime, ns):
    assert read(archive({"name": "a", "mtime": mtime}))[0].mtime_ns == ns


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_members_of_backups_and_exports_keep_the_bytes_that_tarfile_gave_them(form):
    fields = {"name": "catalog.db.zst.00000000", "size": 3, "mode": 0o600, "mtime": 1_700_000_000}
    ours = tar.private_file(fields["name"], b"xxx", fields["mtime"])
    assert ours + tar.END == archive(fields, form=form)


def test_a_cut_is_noticed_anywhere():
    data = archive({"name": "a" * 200, "size": 600})
    for length in range(0, len(data), 61):
        reader = tar.Reader(io.BytesIO(data[:length]).read)
        with pytest.raises(tar.CutShortError):
            _ = list(reader), reader.check_end()


def test_a_layer_may_lack_its_padding_and_its_end_but_none_of_its_data():
    data = archive({"name": "a", "size": 3})
    assert len(read(data[: tar.BLOCK + 3], needs_end=False)) == 1
    with pytest.raises(tar.CutShortError):
        read(data[: tar.BLOCK + 2], needs_end=False)
