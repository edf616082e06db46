import asyncio
import io
import tarfile
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest
from agents.editor import ApplyPatchOperation
from agents.sandbox import Manifest, errors
from agents.sandbox.entries import Dir, File
from agents.sandbox.manifest import Environment
from agents.sandbox.types import Group, Permissions, User

import pinfold
from pinfold.integrations.openai_agents import PinfoldSandboxClient, PinfoldSandboxClientOptions
from tests.support.server import TINY
from tests.support.tars import member, tar_of
from tests.system.openai_agents.helpers import sh

pytestmark = pytest.mark.anyio

TEAM = Group(name="team", users=[User(name="ann")])
MANIFEST = Manifest(
    users=[User(name="bob")],
    groups=[TEAM],
    environment=Environment(value={"FROM_MANIFEST": "m"}),
    entries={
        "readme": File(content=b"hello"),
        "team": Dir(
            group=TEAM, permissions=Permissions(group=7), children={"plan": File(content=b"plan")}
        ),
    },
)


@pytest.fixture(scope="module")
async def session(sdk_client):
    options = PinfoldSandboxClientOptions(
        memory="512M", env={"FROM_OPTIONS": "o"}, ports=[8000], private_previews=True
    )
    client = PinfoldSandboxClient(client=sdk_client)
    async with await client.create(manifest=MANIFEST, options=options) as session:
        yield session


async def test_commands_run_in_the_workspace_with_its_environment(session):
    assert await sh(session, "echo $PWD $FROM_MANIFEST $FROM_OPTIONS") == "/workspace m o"
    assert session.sandbox.info.memory == 512 << 20
    result = await session.exec(r"printf '\377'; echo oops >&2; exit 3")
    assert (result.stdout, result.stderr, result.exit_code) == (b"\xff", b"oops\n", 3)
    assert (await session.exec("no-such-program", shell=False)).exit_code == 127
    assert (await session.pty_exec_start("ls", shell=["no-such-shell", "-c"])).exit_code == 127


async def test_a_timeout_kills_all_and_keeps_the_output(session):
    line = "echo out; echo err >&2; setsid sleep 901 & sleep 901"
    with pytest.raises(errors.ExecTimeoutError) as caught:
        await session.exec(line, timeout=1, shell=["sh", "-c"])
    assert (caught.value.context["stdout"], caught.value.context["stderr"]) == (b"out\n", b"err\n")
    assert "901" not in await sh(session, "ps -eo args")


async def test_user_applies_to_commands_files_and_terminals(session):
    assert await sh(session, "id -Gn", user=User(name="ann")) == "ann team"
    assert await sh(session, "id -un", user="root") == "root"
    assert not (await session.exec("sudo -n true", user="ann")).ok()
    update = await session.pty_exec_start("id -un; test -t 0", user="bob", tty=True)
    assert (update.output, update.exit_code) == (b"bob\r\n", 0)

    await session.write(Path("team/notes"), io.BytesIO(b"\0mine"), user="ann")
    assert await sh(session, "stat -c %U team/notes", user="ann") == "ann"
    assert (await session.read(Path("team/notes"), user="ann")).read() == b"\0mine"
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("team/plan"), user="bob")
    for path in ("team/intruder", "readme"):
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path(path), io.BytesIO(b"bob"), user="bob")
    with pytest.raises(errors.ExecTransportError, match="no user 'eve'"):
        await session.exec("true", user="eve")


async def test_a_user_reaches_a_directory_that_is_closed_to_the_others(session):
    await sh(session, "mkdir -m 700 den && echo secret > den/diary", user="bob")
    assert [Path(each.path).name for each in await session.ls("den", user="bob")] == ["diary"]
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("den/diary"), user="ann")


async def test_the_manifest_can_be_applied_again(session):
    await sh(session, "echo changed > readme")
    await session.apply_manifest()
    assert await sh(session, "cat readme; stat -c ' %G' team") == "hello team"


async def test_file_calls_stay_in_the_workspace(session):
    await sh(session, "ln -s /etc way-out")
    for path in ("../etc/passwd", "/etc/passwd", "way-out/passwd"):
        with pytest.raises(errors.InvalidManifestPathError):
            await session.read(Path(path))
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("absent"))
    assert await session.read_bounded(Path("readme"), max_bytes=2) == b"he"


async def test_hydration_is_all_or_nothing_and_follows_no_symlink(session):
    with pytest.raises(errors.WorkspaceArchiveWriteError, match="outside the workspace"):
        await session.hydrate_workspace(tar_of(member("first"), member("../tmp/second")))
    await sh(session, "test ! -e first && test ! -e /tmp/second && ln -s /tmp door")
    await session.hydrate_workspace(tar_of(member("door/third", uid=0, mode=0o4755)))
    assert await sh(session, "test ! -e /tmp/third && stat -c '%U %a' door/third") == "ubuntu 755"
    with tarfile.open(fileobj=await session.persist_workspace()) as archive:
        assert "./door/third" in archive.getnames()


async def test_a_terminal_takes_an_interrupt_and_a_pipe_takes_nothing(session):
    terminal, pipe = await asyncio.gather(
        session.pty_exec_start("sleep", "902", shell=False, tty=True, yield_time_s=0),
        session.pty_exec_start("setsid sleep 902 & sleep 902", yield_time_s=0),
    )
    ended = await session.pty_write_stdin(
        session_id=terminal.process_id, chars="\x03", yield_time_s=30
    )
    assert (ended.process_id, ended.exit_code) == (None, 130)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=terminal.process_id, chars="")
    with pytest.raises(RuntimeError, match="stdin is not available"):
        await session.pty_write_stdin(session_id=pipe.process_id, chars="x")
    await session.pty_terminate_all()
    assert "902" not in await sh(session, "ps -eo args")


async def test_a_flood_keeps_its_start_and_its_end(session):
    update = await session.pty_exec_start("echo start; yes é | head -c 6000000; echo end")
    text = update.output.decode()
    assert (text[:8], text[-6:]) == ("start\né\n", "é\nend\n")
    assert "[3000010 characters left out]" in text
    assert "\ufffd" not in text


async def test_a_port_resolves_to_its_private_preview(session):
    await session.pty_exec_start("python -m http.server 8000", yield_time_s=0)
    await sh(session, "until curl -so /dev/null localhost:8000; do sleep .05; done", timeout=60)
    url = urlsplit((await session.resolve_exposed_port(8000)).url_for("http"))
    headers = {"X-Pinfold-Preview-Token": url.query.partition("=")[2]}
    async with httpx.AsyncClient(trust_env=False) as http:
        answer = await http.get(f"http://{url.netloc}/readme", headers=headers)
    assert answer.text == "hello"
    with pytest.raises(errors.ExposedPortUnavailableError):
        await session.resolve_exposed_port(8001)


async def test_a_patch_adds_changes_and_moves_a_file(session):
    await session.apply_patch({"type": "create_file", "path": "src/a.txt", "diff": "+one\n"})
    change = ApplyPatchOperation(
        type="update_file", path="src/a.txt", diff="@@\n-one\n+two\n", move_to="src/b.txt"
    )
    await session.apply_patch(change)
    assert await sh(session, "ls src; cat src/b.txt") == "b.txt\ntwo"


async def test_the_engine_and_the_idle_time_reach_the_server(start_server):
    server = start_server('[engine]\nallowed = ["container"]')
    client = PinfoldSandboxClient(
        PinfoldSandboxClientOptions(image=TINY, engine="microvm", idle=timedelta(minutes=10)),
        client=pinfold.Client(url=server.url, token=server.token),
    )
    with pytest.raises(pinfold.InvalidRequestError, match="only container, not microvm"):
        await client.create()
    session = await client.create(options=PinfoldSandboxClientOptions(engine="container"))
    await client.delete(session)
    again = await client.resume(
        client.deserialize_session_state(client.serialize_session_state(session.state))
    )
    info = again.sandbox.info
    assert (info.engine, info.idle) == ("container", timedelta(minutes=10))
