"""Warnings of what nears its limit."""

import json
import os

import pytest

import pinfold
from pinfold.model.units import GIB, MIB
from tests.support.api import DRIVES, EXTRAS, Api
from tests.support.mounts import private_mounts
from tests.support.server import Server, eventually

LIMIT = 32 * MIB
QUOTAS = """
[quotas.projects.small]
drives = 20
[quotas.projects.default]
sessions = 3
"""


def warnings(api, kind):
    return [each for each in api.get(f"{EXTRAS}/warnings")["warnings"] if each["kind"] == kind]


def told(api, kind):
    lines = api.request("GET", f"{EXTRAS}/events", params={"follow": False}).content.splitlines()
    return [e["type"] for e in map(json.loads, lines) if e.get("warning", {}).get("kind") == kind]


def write(box, path, share):
    box.sh(f"head -c {int(LIMIT * share)} /dev/zero > {path}; sync {path}", sudo=True)


@pytest.fixture(scope="module", params=["btrfs", pytest.param("directory", marks=pytest.mark.slow)])
def site(request):
    private = Server(f'[storage]\ndriver = "{request.param}"\n{QUOTAS}')
    try:
        yield private.start().add_tiny_image()
    finally:
        log = private.remove()
    assert "Traceback" not in log, log


def test_a_drive_that_a_running_writer_fills_is_warned_of_to_those_who_may_know(site):
    api = site.api
    api.drive("d", maxSizeBytes=LIMIT)
    writer, bystander = api.create(mounts={"/d": {"drive": "d"}}), api.create()
    write(writer, "/d/f", 0.93)
    (warning,) = eventually(lambda: warnings(api, "drive"), within=120)
    assert (warning["project"], warning["name"], warning["limit"]) == ("default", "d", LIMIT)
    assert 0.9 * LIMIT <= warning["used"] <= LIMIT
    assert "pinfold drive set d --max-size" in warning["message"]
    for grant, sees in (
        ({"readOnly": True}, True),
        ({"sandbox": writer.name}, True),
        ({"sandbox": bystander.name}, False),
        ({"project": "other"}, False),
    ):
        other = Api(site.url, site.mint(**grant))
        assert (bool(warnings(other, "drive")), bool(told(other, "drive"))) == (sees, sees)

    writer.delete()
    bystander.delete()
    assert "Warning: The drive 'd' holds" in site.cli("df").stdout
    found = pinfold.Events.warnings(client=pinfold.Client(url=site.url, token=site.token))
    assert [each.raw["since"] for each in found if each.kind == "drive"] == [warning["since"]]
    api.patch(f"{EXTRAS}/drives/d", {"maxSizeBytes": 2 * LIMIT})
    eventually(lambda: not warnings(api, "drive"))
    assert told(api, "drive") == ["limit.near", "limit.cleared"]


def test_a_quota_is_warned_of_once_while_it_hovers_at_the_line(site):
    api = Api(site.url, site.mint(project="small"))
    for number in range(18):
        api.drive(f"d{number}")
    (warning,) = eventually(lambda: warnings(api, "project"))
    assert (warning["quota"], warning["used"], warning["limit"]) == ("drives", 18, 20)
    assert "raise quotas.projects.small.drives" in warning["message"]
    api.delete(f"{DRIVES}/d0")
    eventually(lambda: [each["used"] for each in warnings(api, "project")] == [17])
    api.delete(f"{DRIVES}/d1")
    eventually(lambda: not warnings(api, "project"))
    assert told(api, "project") == ["limit.near", "limit.cleared"]


@pytest.mark.slow
@pytest.mark.container_only("a microVM's disk has a filesystem's overhead, and keeps its blocks")
def test_a_sandbox_that_fills_its_disk_is_warned_of_until_it_deletes(site):
    box = site.api.create(resources={"diskBytes": LIMIT}, persistent=False)
    write(box, "/tmp/f", 0.92)
    (warning,) = eventually(lambda: warnings(site.api, "sandbox"), within=120)
    assert (warning["name"], warning["limit"]) == (box.name, LIMIT)
    box.sh("rm /tmp/f; sync", sudo=True)
    eventually(lambda: not warnings(site.api, "sandbox"), within=120)
    box.delete()


@pytest.mark.slow
def test_running_sandboxes_count_towards_a_warning(site):
    boxes = [site.api.create(persistent=False) for _ in range(3)]
    (warning,) = eventually(lambda: warnings(site.api, "project"))
    assert (warning["project"], warning["quota"], warning["used"]) == ("default", "sessions", 3)
    for box in boxes:
        box.delete()
    eventually(lambda: not warnings(site.api, "project"))


@pytest.mark.slow
def test_a_restarted_server_warns_of_what_is_stored(start_server):
    server = start_server('[quotas]\nstorage = "33M"')
    server.api.drive("d", maxSizeBytes=LIMIT)
    writer = server.api.create(mounts={"/d": {"drive": "d"}}, persistent=False)
    write(writer, "/d/f", 0.95)
    writer.delete()
    server.restart()
    assert eventually(lambda: warnings(server.api, "drive"))[0]["name"] == "d"
    assert [each["quota"] for each in warnings(server.api, "project")] == ["storage"]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("driver", ["btrfs", "directory"])
async def test_operators_alone_are_warned_of_the_disk_before_work_is_refused(tmp_path, driver):
    async with private_mounts(tmp_path) as mounts:
        config = f'[storage]\ndriver = "{driver}"\nreserve = "200M"'
        server = Server(config, home=mounts.disk("ext4", GIB))
        try:
            api = server.start().add_tiny_image().api
            assert warnings(api, "disk") == []
            with (server.home / "filler").open("wb") as filler:
                free = api.get(f"{EXTRAS}/storage")["storage"]["freeBytes"]
                os.posix_fallocate(filler.fileno(), 0, free - 340 * MIB)
            (warning,) = eventually(lambda: warnings(api, "disk"))
            assert warning["used"] < warning["limit"]
            assert api.create().sh("echo works") == "works\n"
            tenant = Api(server.url, server.mint())
            assert warnings(tenant, "disk") == told(tenant, "disk") == []
            (server.home / "filler").unlink()
            eventually(lambda: told(api, "disk") == ["limit.near", "limit.cleared"])
        finally:
            server.cli("server", "stop", "--sandboxes")
