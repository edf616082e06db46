"""Which server's roots a session is found in, on plain directories laid out as cgroup v1 is."""

from pathlib import Path

import pytest

from pinfold.host.cgroups import placement
from pinfold.host.cgroups.tree import CgroupTree


@pytest.fixture
def start_from(tmp_path, monkeypatch):
    """As under systemd, logins share some cgroups with each other and some with every process."""

    def start(unit, *, is_login):
        places = {"pids": unit, "memory": unit, "devices": "logins" if is_login else unit}
        places |= dict.fromkeys(("cpu", "cpuacct", "freezer"), ".")
        own = {controller: tmp_path / controller / place for controller, place in places.items()}
        monkeypatch.setattr(placement, "own_cgroups", lambda: own)
        return CgroupTree(tmp_path / "home", tmp_path / "record", None)

    monkeypatch.setattr(placement, "is_v2", lambda: False)
    return start


def launch(tree, name):
    cgroup = tree.session(name)
    for controller in cgroup.controllers:
        Path(cgroup.path(controller)).mkdir()
    return cgroup.path("pids")


def test_each_session_is_found_where_its_own_server_made_it(start_from):
    made = {
        unit: launch(start_from(unit, is_login=unit != "service"), unit)
        for unit in ("first", "second", "service")
    }
    found = start_from("service", is_login=False).existing()
    assert {name: cgroup.path("pids") for name, cgroup in found.items()} == made


def test_an_earlier_server_with_no_session_is_forgotten_and_leaves_our_roots(start_from):
    start_from("first", is_login=True)
    tree = start_from("service", is_login=False)
    assert (len(tree.roots), tree.existing()) == (2, {})
    assert all(root.exists() for root in tree.roots[-1].values())
    assert len(start_from("service", is_login=False).roots) == 1
