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


def with_records(text):
    pax = tar.encode(tar.Header(b"pax", b"x", 0, 0, 0, 0, len(text), b"", {}))
    return pax + text + tar.padding(len(text)) + archive({"name": "a"})


def with_field(start, value, *, signed=False):
    block = bytearray(archive({"name": "a"})[: tar.BLOCK])
    block[start : start + len(value)] = value
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(memoryview(block).cast("b" if signed else "B"))
    return bytes(block) + tar.END


QUIRKS = {
    "signed checksum": (tar.Quirk.LOOSE_HEADERS, with_field(0, b"\xe9", signed=True)),
    "negative field": (tar.Quirk.LOOSE_HEADERS, with_field(136, b"\xff" * 12)),
    "text after a field": (tar.Quirk.LOOSE_HEADERS, with_field(108, b"1\0x")),
    "exponent": (tar.Quirk.LOOSE_HEADERS, with_records(b"13 mtime=1e3\n")),
    "negative id": (tar.Quirk.LOOSE_HEADERS, with_records(b"10 uid=-1\n")),
    "long time": (tar.Quirk.LOOSE_HEADERS, with_records(b"30 mtime=%d\n" % 10**19)),
    "empty size": (tar.Quirk.EMPTY_VALUES, with_records(b"8 size=\n")),
    "empty time": (tar.Quirk.EMPTY_VALUES, with_records(b"9 mtime=\n")),
    "padding": (tar.Quirk.PADDED_RECORDS, with_records(b"8 uid=1\n\0\0")),
}


@pytest.mark.parametrize("name", QUIRKS)
def test_a_quirk_is_refused_unless_the_reader_names_it(name):
    quirk, data = QUIRKS[name]
    assert len(read(data, quirks=quirk)) == 1
    with pytest.raises(tar.TarError):
        read(data, quirks=~quirk)


@pytest.mark.parametrize("time", ["1e999999999", "9" * 5000], ids=["exponent", "digits"])
def test_a_time_that_would_be_costly_to_compute_is_refused(time):
    with pytest.raises(tar.TarError, match="malformed"):
        read(archive({"name": "a", "pax_headers": {"mtime": time}}))


def test_the_name_of_an_attribute_does_not_make_a_file_sparse():
    records = {"SCHILY.xattr.user.GNU.sparse.major": "1"}
    assert not read(archive({"name": "a", "pax_headers": records}))[0].is_sparse


@pytest.mark.parametrize(("field", "path"), [(b"usr", b"usr/a"), (b"14524770400", b"a")])
def test_a_gnu_header_may_hold_a_prefix_or_a_time(field, path):
    assert read(with_field(257, b"ustar  \0".ljust(88, b"\0") + field))[0].path == path
