import io
import tarfile
from pathlib import PurePosixPath
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
from agents.sandbox.util.tar_utils import validate_tar_bytes

import pinfold
from pinfold.integrations.openai_agents import archives
from tests.support.tars import member, tar_of


def rewritten(source, skip=()):
    archives.rewrite(source, target := io.BytesIO(), skip=set(map(PurePosixPath, skip)))
    return target


@pytest.mark.parametrize(
    ("members", "why"),
    [
        ([member("../up")], "outside"),
        ([member("/etc/passwd")], "outside"),
        ([member("a", LNKTYPE, linkname="/etc/shadow")], "outside"),
        ([member("a", LNKTYPE, linkname="absent")], "nor a link"),
        ([member("a", SYMTYPE, linkname="/etc"), member("a/passwd")], "through a symlink"),
        ([member("a", SYMTYPE, linkname="/etc/passwd"), member("./a")], "twice"),
        ([member("a/b"), member("a", SYMTYPE, linkname="/etc")], "twice"),
        ([member(".", SYMTYPE, linkname="/")], "twice"),
        ([member("a", pax_headers={"comment": "x" * 2**21})], "header is longer"),
        ([member("a/" * 300 + "b")], "too long"),
    ],
)
def test_a_hostile_archive_is_refused(members, why):
    with pytest.raises(pinfold.InvalidRequestError, match=why):
        rewritten(tar_of(*members))


@pytest.mark.parametrize("length", [0, 100, 600, 1024, 1100])
def test_a_cut_archive_is_refused(length):
    whole = tar_of(member("a", size=500), member("b", size=500)).read()
    with pytest.raises(pinfold.InvalidRequestError, match="not a whole"):
        rewritten(io.BytesIO(whole[:length]))


def test_what_is_left_is_plain_and_other_clients_accept_it():
    source = tar_of(
        member("bin/tool", mode=0o6755, size=3),
        member("twin", LNKTYPE, linkname="bin/tool"),
        member("disk", CHRTYPE),
        member("pipe", FIFOTYPE),
        member("python", SYMTYPE, linkname="/usr/bin/python3"),
        member("cache", DIRTYPE),
        member("cache/key"),
        member("cached"),
    )
    result = rewritten(source, skip=["cache"])
    validate_tar_bytes(result.getvalue())
    with tarfile.open(fileobj=result) as archive:
        assert archive.getnames() == ["./bin", "./bin/tool", "./twin", "./python", "./cached"]
        assert archive.getmember("./bin/tool").mode == 0o755
        assert archive.extractfile("./twin").read() == b"xxx"


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 30_000), ("MAX_ENTRIES", 8)])
def test_links_and_implied_directories_count_against_the_limits(monkeypatch, limit, value):
    monkeypatch.setattr(archives, limit, value)
    links = [member(f"{number}/a", LNKTYPE, linkname="big") for number in range(5)]
    with pytest.raises(pinfold.TooLargeError):
        rewritten(tar_of(member("big", size=10_000), *links))
