"""A home's host ids belong to nobody else on the machine."""

import pwd

import pytest

from pinfold.host import ids
from pinfold.host.ids import IdRange, claim_id_range, release_id_range
from pinfold.model.errors import UnavailableError

BASE = 0x7123_0000


@pytest.fixture
def subuid(tmp_path, monkeypatch):
    monkeypatch.setattr(ids, "_CLAIMS", tmp_path / "claims")
    monkeypatch.setattr(ids, "_SUBORDINATE_IDS", [tmp_path / "subuid"])
    return tmp_path / "subuid"


@pytest.fixture
def home(tmp_path, subuid):
    """A home that has only its low ids, as the first release left it."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home/id-range").write_text(f"{BASE}\n")
    return tmp_path / "home"


def test_an_existing_home_keeps_its_ids_and_gains_high_ones_for_good(home):
    claimed = claim_id_range(home)
    assert claimed.on_host(1000) == BASE + 1000
    assert claim_id_range(home) == claimed
    release_id_range(home)
    assert list(home.iterdir()) == []


@pytest.mark.parametrize("number", [0, 65_535, 65_536, 1_000_000, IdRange.size - 1])
def test_the_kernels_map_and_ours_agree(number):
    claimed = IdRange(BASE, 0x4000_0000)
    lines = [[*map(int, line.split())] for line in claimed.id_map.splitlines()]
    (mapped,) = [host + number - first for first, host, n in lines if 0 <= number - first < n]
    assert (claimed.on_host(number), claimed.in_sandbox(mapped)) == (mapped, number)


def test_high_ids_avoid_subordinate_ids_and_other_homes(home, subuid, tmp_path):
    last_free = 0x7000_0000 - IdRange.size
    subuid.write_text(f"lxd:1000000:{last_free - 1_000_000}\n")
    assert claim_id_range(home).high_base == last_free
    (tmp_path / "second").mkdir()
    assert claim_id_range(tmp_path / "second").high_base >= 1 << 31


def test_a_machine_without_room_says_what_to_narrow(home, subuid):
    subuid.write_text(f"a:1000000:{0x7000_0000 - 1_000_000}\nb:{(1 << 31) - 1}:{1 << 31}\n")
    with pytest.raises(UnavailableError, match="/etc/subuid"):
        claim_id_range(home)


@pytest.mark.parametrize("part", ["low", "high", "gateway"])
def test_an_account_among_a_homes_ids_is_refused(home, monkeypatch, part):
    claimed = claim_id_range(home)
    uid = {"low": BASE + 5, "high": claimed.on_host(197_609), "gateway": claimed.gateway}[part]
    user = pwd.struct_passwd(("squatter", "", uid, 0, "", "", ""))
    monkeypatch.setattr(pwd, "getpwall", lambda: [user])
    with pytest.raises(UnavailableError, match="the user squatter"):
        claim_id_range(home)
