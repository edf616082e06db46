"""The audit log: what it records, what it must not, and what it survives."""

import asyncio
import contextlib
import json
import sqlite3
import uuid

import httpx
import pytest
from starlette.routing import Route

import pinfold
from pinfold.control.monitoring import audit as recording
from pinfold.control.monitoring.audit_file import FORMAT, AuditRecord
from pinfold.model.errors import UnavailableError
from pinfold.model.units import GIB, KIB, MIB
from pinfold.server.app import create_app
from pinfold.server.routing.access import Scope, acts
from pinfold.server.routing.routes import Routes, RouteTable, list_routes
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS, Api, refusal, tar_of
from tests.support.mounts import private_mounts
from tests.support.server import Server, eventually
from tests.system.tokens.world import INTERACTIVE, LOGINS, TOKENS, socket_status

AUDIT = f"{EXTRAS}/audit"


def entries(api, **filters):
    """Oldest first."""
    return api.everything(AUDIT, "entries", limit=100, sortOrder="asc", **filters)


@pytest.fixture
def name():
    return f"audit-{uuid.uuid4().hex[:8]}"


def test_every_route_that_acts_or_gives_out_files_has_an_action():
    unaudited = {
        f"{method} {template}"
        for method, template, _, access in list_routes(create_app(None, str).routes)
        if not access.action
        and (method != "GET" or not access.read_only or template.endswith("/export"))
    }
    # These are closed to read-only tokens, but they only describe.
    terminals = f"GET {EXTRAS}/sessions/{{session_id}}/terminals"
    stamps = f"GET {EXTRAS}/builds/{{build_id}}/context"
    assert unaudited == {terminals, terminals + "/{terminal_id}", stamps}


def test_a_route_cannot_escape_it_by_saying_nothing():
    with pytest.raises(ValueError, match="must name its action"):
        Routes("new").add("POST", "/new", acts(Scope.PROJECT, None))
    undeclared = RouteTable([Route("/new", lambda: None)]).find("GET", "/new")
    assert undeclared.access.action == "GET /new"


def test_it_says_who_did_what_to_what(server, name):
    made = server.api.post(TOKENS, {"name": "robot"})
    api = Api(server.url, made["secret"])
    drive = api.drive(name)
    box = api.create(mounts={"/d": {"drive": name}})
    box.write("f", b"x")
    box.read("f")
    command = box.start("nc", "-ll", "-p", "4000", "-e", "cat")
    eventually(
        lambda: socket_status(server, f"{box.extras_path}/ports/4000", made["secret"]) == 101
    )
    api.post(f"{command}/kill")
    ticket = api.post(f"{box.session_path}/interactive")["token"]
    assert socket_status(server, f"{INTERACTIVE}?token={ticket}") == 101
    box.resume()
    box.refresh()
    snapshot = box.snapshot()["id"]
    api.request("GET", f"{EXTRAS}/drives/{drive['id']}/export")
    refusal(box.run, "true")
    box.resume()
    box.fork(name=f"{name}-fork", persistent=False).delete()
    box.delete()
    api.delete(f"{SNAPSHOTS}/{snapshot}")
    api.delete(f"{DRIVES}/{name}")

    found = entries(api, subject=made["token"]["id"])
    told = [(e["action"], e["target"], e.get("detail"), e["status"]) for e in found]
    assert [each for each in told if each[0] != "port.connect" or each[3] == 101] == [
        ("drive.create", name, None, 201),
        ("sandbox.create", box.name, None, 200),
        ("file.write", box.name, None, 200),
        ("file.read", box.name, None, 200),
        ("command.run", box.name, None, 200),
        ("port.connect", box.name, "4000", 101),
        ("command.kill", box.name, command.rpartition("/")[2], 200),
        ("terminal.ticket", box.name, None, 200),
        ("terminal.connect", box.name, None, 101),
        ("snapshot.create", box.name, snapshot, 200),
        ("drive.export", name, None, 200),
        ("command.run", box.name, None, 410),
        ("sandbox.resume", box.name, None, 200),
        ("sandbox.fork", box.name, f"{name}-fork", 200),
        ("sandbox.delete", f"{name}-fork", None, 200),
        ("sandbox.delete", box.name, None, 200),
        ("snapshot.delete", snapshot, None, 200),
        ("drive.delete", name, None, 200),
    ]
    who = {"subject": made["token"]["id"], "name": "robot"}
    assert all(
        (e["actor"], e["address"], e["project"]) == (who, "127.0.0.1", "default") for e in found
    )
    assert entries(api, sandbox=box.name) == [e for e in found if e["target"] == box.name]
    assert entries(api, requestId=found[3]["requestId"]) == [found[3]]
    newest = api.everything(AUDIT, "entries", limit=7, subject=who["subject"])
    assert newest == found[::-1]
    assert refusal(api.get, AUDIT, cursor="x").message.startswith("cursor:")


def test_a_confined_token_and_a_login_are_named_for_whom_they_stand(server, box, name):
    box.api.post(f"{box.extras_path}/users", {"name": "coder"})
    made = server.api.post(TOKENS, {"name": name, "sandbox": box.name, "user": "coder"})
    login = Api(server.url, Api(server.url, made["secret"]).post(LOGINS)["secret"])
    assert refusal(login.post, f"{box.session_path}/stop").status == 403
    assert refusal(login.get, AUDIT).status == 403
    _, stop, read = entries(server.api, subject=made["token"]["id"])
    assert (stop["action"], stop["target"], stop["status"]) == ("sandbox.stop", box.name, 403)
    assert (read["action"], read["status"]) == (f"GET {AUDIT}", 403)
    assert stop["actor"] == {
        "subject": made["token"]["id"],
        "name": name,
        "sandbox": box.name,
        "user": "coder",
        "login": True,
    }


def test_a_project_reads_its_own_entries_and_no_others(server, box, name):
    made = server.api.post(TOKENS, {"project": name})
    operator = server.api.post(TOKENS, {"operator": True})["token"]["id"]
    tenant = Api(server.url, made["secret"])
    tenant.drive("d")
    refusal(tenant.post, f"{box.session_path}/stop")
    reader = Api(server.url, server.mint(project=name, readOnly=True))
    found = entries(reader)
    assert [(e["action"], e["target"]) for e in found[:3]] == [
        ("token.create", made["token"]["id"]),
        ("drive.create", "d"),
        ("sandbox.stop", box.id),
    ]
    assert {e["project"] for e in found} == {name}
    assert box.name not in repr(found)
    assert entries(reader, sandbox=box.name) == []
    neighbour = Api(server.url, server.mint())
    for token_id in (made["token"]["id"], operator):
        assert entries(neighbour, target=token_id) == []
        assert len(entries(server.api, target=token_id)) == 1


def test_no_secret_reaches_it(server, create):
    opaque = server.mint()
    box = create(env={"KEY": "sk-audit-env"}, tags={"a": "sk-audit-tag"})
    box.run("echo", "sk-audit-argument", env={"OTHER": "sk-audit-variable"})
    box.write("sk-audit-path", b"sk-audit-content", __hint="sk-audit-query")
    ticket = box.api.post(f"{box.session_path}/interactive")["token"]
    socket_status(server, f"{INTERACTIVE}?token={ticket}")
    for token in (opaque, server.token):
        headers = {"X-Request-Id": token}
        assert server.api.http.delete(f"{TOKENS}/{token}", headers=headers).status_code == 404
        assert server.api.http.delete(f"{SANDBOXES}/{token}").status_code == 404
    assert len(entries(server.api, sandbox=box.name)) == 5
    stored = b"".join(path.read_bytes() for path in server.home.glob("logs/audit.db*"))
    assert box.name.encode() in stored
    for secret in ("sk-audit", ticket, opaque, server.token[:100]):
        assert secret.encode() not in stored


def test_the_sdk_and_the_cli_read_it(server, box):
    box.run("true")
    client = pinfold.Client(url=server.url, token=server.token)
    ran, created = pinfold.Audit.list(sandbox=box.name, client=client)
    assert (ran.action, ran.token_name, ran.status) == ("command.run", "setup:root", 200)
    printed = json.loads(server.cli("audit", "--sandbox", box.name, "--json").stdout)
    assert printed == [ran.raw, created.raw]
    _, row = server.cli("audit", "--sandbox", box.name, "-n", "1").stdout.splitlines()
    assert row.split()[-3:] == ["command.run", box.name, "200"]


@pytest.mark.slow
def test_a_flood_of_refusals_is_counted_and_all_outlasts_a_restart(start_server):
    server = start_server(image=False)
    noisy, quiet = (Api(server.url, server.mint(readOnly=True)) for _ in range(2))
    flood = recording.REFUSALS_OF_ONE + 10
    with httpx.Client(base_url=server.url, trust_env=False) as stranger:
        for _ in range(flood):
            assert stranger.delete(f"{SANDBOXES}/chosen-by-a-stranger").status_code == 401
            assert refusal(noisy.drive, "noise").status == 403
    refusal(quiet.drive, "signal")
    server.restart()

    found = entries(server.api)
    assert [e["target"] for e in found if e["action"] == "drive.create"] == [
        *["noise"] * recording.REFUSALS_OF_ONE,
        "signal",
    ]
    strangers = [e for e in found if e["actor"] == {"subject": "anonymous"}]
    assert len(strangers) == recording.REFUSALS_OF_ONE
    assert {(e["action"], e.get("target"), e["status"]) for e in strangers} == {
        ("sandbox.delete", None, 401)
    }
    skipped = {e.get("project"): e["count"] for e in found if e["action"] == "audit.skipped"}
    assert skipped == {None: 10, "default": 10}
    assert 401 not in {e["status"] for e in entries(Api(server.url, server.mint()))}


@pytest.mark.slow
def test_a_call_that_ends_with_its_token_is_no_refusal(server, box):
    """Or one could use up the refusals that are recorded, and then write files unseen."""
    made = server.api.post(TOKENS, {"sandbox": box.name})
    api = Api(server.url, made["secret"])
    for _ in range(recording.REFUSALS_OF_ONE):
        assert refusal(api.get, DRIVES).status == 403

    def body():
        yield tar_of({"planted": b"x", "rest": bytes(4 * MIB)}, compress=False)[: 2 * MIB]
        eventually(lambda: box.run("test", "-e", "planted").code == 0)
        server.api.delete(f"{TOKENS}/{made['token']['id']}")

    assert api.http.post(f"{box.session_path}/fs/write", content=body()).status_code == 401
    (entry,) = entries(server.api, subject=made["token"]["id"], action="file.write")
    assert entry["status"] == 499


async def everything(audit, **equal):
    return [entry for _, entry in await audit.select(equal, None, descending=False, limit=10**6)]


@pytest.mark.anyio
async def test_many_addresses_together_are_bounded_too(tmp_path):
    async with recording.AuditLog.open(tmp_path / "audit.db") as audit:
        for number in range(2 * recording.REFUSALS_OF_ALL):
            audit.record(AuditRecord(1, "sandbox.create", 401, "anonymous", address=str(number)))
        audit.record(AuditRecord(1, "sandbox.create", 403, "tok", "p"))
        assert len(await everything(audit)) == recording.REFUSALS_OF_ALL + 1


@pytest.mark.anyio
async def test_a_queue_of_searches_does_not_hold_up_the_writing(tmp_path):
    async with recording.AuditLog.open(tmp_path / "audit.db") as audit:
        searches = [asyncio.create_task(everything(audit)) for _ in range(50)]
        await searches[0]
        audit.record(entry := AuditRecord(1, "token.create", 200, "tok"))
        assert (await asyncio.gather(*searches))[-1] == [entry]


@pytest.mark.anyio
async def test_at_its_size_limit_a_flood_pushes_out_only_its_own_kind(tmp_path):
    path, limit = tmp_path / "audit.db", 256 * KIB
    precious = [
        AuditRecord(1, "command.run", 200, "tok", "quiet"),
        AuditRecord(1, "token.create", 200, "tok", "busy"),
        AuditRecord(1, "command.run", 403, "tok", "busy"),
    ]
    for run in range(2):
        async with recording.AuditLog.open(path, limit) as audit:
            for entry in precious * (not run):
                audit.record(entry)
            for number in range(10_000):
                audit.record(AuditRecord(2, "command.run", 200, "tok", "busy", f"{run}-{number}"))
                if number % 200 == 0:
                    await everything(audit, project="quiet")
            found = await everything(audit)
        assert found[:3] == precious
        assert (found[-1].request_id, 500 < len(found) < 10_000) == (f"{run}-9999", True)
        assert path.stat().st_size < 1.25 * limit


@pytest.mark.anyio
async def test_a_newer_format_is_refused_and_a_damaged_file_is_set_aside(tmp_path):
    path = tmp_path / "audit.db"
    with contextlib.closing(sqlite3.connect(path)) as newer:
        newer.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    with pytest.raises(UnavailableError, match="Upgrade Pinfold"):
        async with recording.AuditLog.open(path):
            pass
    assert path.read_bytes() == before

    path.write_bytes(b"not a database" * 1000)
    async with recording.AuditLog.open(path) as audit:
        audit.record(entry := AuditRecord(1, "token.create", 200, "tok"))
        assert await everything(audit) == [entry]
    assert path.with_suffix(".damaged").read_bytes().startswith(b"not a database")


def fill(path):
    with path.open("wb", buffering=0) as filler:
        for size in (MIB, KIB):
            with contextlib.suppress(OSError):
                while filler.write(bytes(size)):
                    pass


@pytest.mark.anyio
async def test_on_a_full_disk_entries_wait_and_those_past_the_bound_are_counted(tmp_path):
    async with private_mounts(tmp_path) as mounts:
        disk = mounts.disk("ext4", 32 * MIB)
        async with recording.AuditLog.open(disk / "audit.db") as audit:
            fill(disk / "filler")
            for _ in range(recording.MAX_UNWRITTEN + 5):
                audit.record(AuditRecord(1, "command.run", 200, "tok", "p"))
            assert await everything(audit) == []
            assert len(audit.unwritten) == recording.MAX_UNWRITTEN
            (disk / "filler").unlink()
            *found, gap = await everything(audit)
    assert (len(found), gap.action, gap.calls) == (recording.MAX_UNWRITTEN, "audit.lost", 5)


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_full_disk_breaks_no_call_and_a_kill_loses_nothing_written(tmp_path):
    async with private_mounts(tmp_path) as mounts:
        config = '[storage]\ndriver = "directory"\nreserve = "200M"'
        server = Server(config, home=mounts.disk("ext4", GIB))
        filler = server.home / "filler"
        try:
            api = server.start().api
            api.drive("d")
            fill(filler)
            eventually(lambda: api.http.get("/health").status_code == 503)
            for _ in range(300):
                assert refusal(api.delete, f"{DRIVES}/missing").status == 404
            api.delete(f"{DRIVES}/d")
            assert len(entries(api)) < 302
            filler.unlink()
            eventually(lambda: api.http.get("/health").status_code == 200)
            eventually(lambda: "\npinfold_audit_unwritten 0.0" in api.http.get("/metrics").text)
            server.kill()
            assert len(entries(server.start().api)) == 302
            assert "Traceback" not in server.log()
        finally:
            filler.unlink(missing_ok=True)
            server.cli("server", "stop", "--sandboxes")
