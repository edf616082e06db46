import contextlib
import json
import signal
import subprocess
import sys

import anyio
import httpx
import pytest

from pinfold import Drive, Sandbox
from pinfold.workspace.tools import TOOLS
from pinfold.workspace.transfer import Transfers
from tests.support.projects import write
from tests.support.server import PINFOLD, TINY, eventually

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_a_model_works_with_no_configuration(stdio, client):
    async with stdio(mode="legacy") as model:
        tools = {tool.name: tool for tool in (await model.client.list_tools()).tools}
        assert tools.keys() >= {*TOOLS, "sandbox_create", "drive_create", "preview_url"}
        assert set(tools["read"].input_schema["properties"]) == {
            *("file_path", "offset", "limit", "sandbox")
        }
        assert tools["grep"].annotations.read_only_hint
        assert not tools["bash"].annotations.read_only_hint
        assert list(Sandbox.list(client=client)) == []

        async with anyio.create_task_group() as calls:
            calls.start_soon(lambda: model.call("write", file_path="a.json", content='{"a": 1}'))
            calls.start_soon(lambda: model.call("bash", command="true"))
        [sandbox] = Sandbox.list(client=client)
        await model.call("edit", file_path="a.json", old_string="1", new_string="2")
        assert await model.call("read", file_path="a.json") == '1\t{"a": 2}'
        assert "No such file" in await model.refused("read", file_path="missing")

        sandbox.run(["sh", "-c", "setsid python3 -m http.server 8000 >/dev/null 2>&1 &"])
        await model.call("bash", command="until curl -s localhost:8000; do sleep .05; done")
        url = httpx.URL(await model.call("preview_url", port=8000))
        page = url.copy_with(path="/a.json", query=None)
        async with httpx.AsyncClient(timeout=60) as browser:
            assert (await browser.get(page)).status_code in (401, 403)
            headers = {"X-Pinfold-Preview-Token": url.params["pinfold_token"]}
            assert (await browser.get(page, headers=headers)).json() == {"a": 2}

        async with anyio.create_task_group() as calls:
            calls.start_soon(lambda: model.call("bash", command="echo $$ > pid; sleep 300"))
            await model.call("bash", command="until [ -s pid ]; do sleep .05; done")
            calls.cancel_scope.cancel()
        gone = await model.call("bash", command="while kill -0 $(cat pid); do sleep .05; done")
        assert gone.startswith("Exit code 0")

        sandbox.stop()
        assert "every process is gone" in await model.call("read", file_path="a.json")
    eventually(lambda: sandbox.refresh().status == "stopped")
    assert sandbox.files.read_text("a.json") == '{"a": 2}'


async def test_a_model_gets_no_more_than_it_was_given(stdio, client, tiny):
    other = Sandbox.create("other", image=TINY, client=client)
    for name in ("private", "shared", "work"):
        Drive.get_or_create(name, client=client)
    Sandbox.create(image=TINY, mounts={"/d": "shared"}, client=client).delete()
    flags = (
        *("--image", TINY, "--allow", "only.test", "--secret", "only.test:X-Key=$KEY"),
        *("--mount", "shared:/shared:ro", "--mount", "work:/work", "--port", "3000"),
        *("--max-sandboxes", "2", "--max-drives", "1", "--on-exit", "delete"),
    )
    async with stdio(*flags, env={"KEY": "the-real-key"}) as model:
        assert "no sandbox" in await model.refused("bash", command="true", sandbox="other")
        assert "no sandbox" in await model.refused("preview_url", port=3000, sandbox="other")
        for tool in ("sandbox_stop", "sandbox_delete"):
            assert "no sandbox" in await model.refused(tool, name="other")
        for drive in ("private", "shared", "work"):
            assert "no drive" in await model.refused("sandbox_create", name="x", drives=[drive])
            assert "no drive" in await model.refused("drive_delete", name=drive)
        assert "lower-case" in await model.refused("sandbox_create", name="../other")
        assert "other" not in await model.call("sandbox_list")
        assert "private" not in await model.call("drive_list")

        shown = await model.call("bash", command="env; touch /work/x /shared/x")
        assert "/shared/x: Read-only" in shown
        assert "the-real-key" not in shown
        assert "PINFOLD_TOKEN" not in shown
        assert "3000" in await model.refused("preview_url", port=22)

        # Its own `other` and `private` are new ones, and arguments beyond the schema do nothing.
        await model.call("drive_create", name="private")
        assert "no more" in await model.refused("drive_create", name="second")
        wishes = {"network": "allow-all", "allow": ["*"], "mounts": {"/p": "private"}}
        await model.call("sandbox_create", name="other", drives=["private"], **wishes)
        assert "no more" in await model.refused("sandbox_create", name="third")
        [made] = (each for each in Sandbox.list(client=client) if each.name.endswith("-other"))
        assert made.info.raw["networkPolicy"]["allowedDomains"] == ["only.test"]
        assert made.info.mounts.keys() == {"/shared", "/drives/private"}
        assert made.info.private_previews
        await model.call("write", file_path="/drives/private/f", content="kept", sandbox="other")
        await model.call("sandbox_delete", name="other")
        await model.call("sandbox_create", name="reader", drives=["private:ro"])
        assert (
            await model.call("read", file_path="/drives/private/f", sandbox="reader") == "1\tkept"
        )
        assert "private: version 1" in await model.call("drive_list")
    assert [each.name for each in Sandbox.list(client=client)] == ["other"]
    assert other.refresh().status == "running"
    versions = {each.name: each.info.version for each in Drive.list(client=client)}
    assert versions == {"private": 0, "shared": 1, "work": 1}


@pytest.mark.slow
async def test_a_lent_sandbox_is_used_as_it_is_and_left(stdio, client, tiny):
    lent = Sandbox.create("lent", image=TINY, timeout="1m", client=client)
    lent.files.write("/tmp/app/note", "mine")
    policy, deadline = lent.info.raw["networkPolicy"], lent.info.expires_at
    flags = ("--sandbox", "lent", "--workdir", "/tmp/app", "--allow", "wider.test")
    recalled = lent.fork("recalled")
    async with stdio(*flags, "--sandbox", "recalled", "--on-exit", "delete") as model:
        await model.call("read", file_path="note", sandbox="recalled")
        recalled.delete(snapshots="none")
        await model.refused("read", file_path="note", sandbox="recalled")
        assert await model.call("read", file_path="note") == "1\tmine"
        for tool in ("sandbox_stop", "sandbox_delete"):
            assert "lent to you" in await model.refused(tool, name="lent")
        assert "none" in await model.refused("preview_url", port=8000)
    info = lent.refresh()
    assert (info.status, info.raw["networkPolicy"]) == ("running", policy)
    assert (info.expires_at - deadline).total_seconds() > 25 * 60


async def test_a_lent_sandboxs_first_result_says_what_was_held_back(stdio, client, tmp_path):
    write(tmp_path / "project", {"app/a": "text", ".env": "A=1"})
    transfers, lent = Transfers(tmp_path / "state"), Sandbox.create("lent", client=client)
    transfers.upload(transfers.plan(tmp_path / "project"), lent)
    async with stdio("--sandbox", "lent", "--workdir", "/workspace/app") as model:
        assert "`.env`: environment files" in await model.refused("read", file_path="../.env")
        assert await model.call("read", file_path="a") == "1\ttext"


@contextlib.contextmanager
def after_calls(environment, flags, *calls):
    """The process of a server that has answered these calls."""
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    messages = [
        {
            "id": 1,
            "method": "initialize",
            "params": hello | {"clientInfo": {"name": "", "version": ""}},
        },
        {"method": "notifications/initialized"},
    ]
    for number, (name, arguments) in enumerate(calls, 2):
        params = {"name": name, "arguments": arguments}
        messages.append({"id": number, "method": "tools/call", "params": params})
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*PINFOLD, "mcp", *flags], env=environment, text=True, **pipes
    ) as process:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=process.stdin, flush=True)
            if "id" in message:
                assert not json.loads(process.stdout.readline())["result"].get("isError")
        yield process


def test_what_was_to_be_deleted_on_exit_goes_after_a_kill_too(environment, client, tiny):
    Sandbox.create("mcp-bystander", image=TINY, client=client)
    calls = ("drive_create", {"name": "d"}), ("sandbox_create", {"name": "s", "drives": ["d"]})
    with after_calls(environment, ["--image", TINY, "--on-exit", "delete"], *calls) as process:
        assert len(list(Sandbox.list(client=client))) == 2
        process.kill()
    eventually(lambda: not list(Drive.list(client=client)))
    assert [each.name for each in Sandbox.list(client=client)] == ["mcp-bystander"]


@pytest.mark.slow
def test_a_signal_stops_its_sandboxes(environment, client):
    with after_calls(environment, [], ("glob", {"pattern": "*"})) as process:
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
        [sandbox] = Sandbox.list(client=client)
        assert f"--sandbox {sandbox.name}" in process.stderr.read()
    assert sandbox.info.status == "stopped"


@pytest.mark.slow
def test_a_missing_extra_is_explained():
    program = "import sys; sys.modules['mcp'] = None; import pinfold.cli; pinfold.cli.main()"
    result = subprocess.run([sys.executable, "-c", program, "mcp"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Add the extra `mcp`" in result.stderr


@pytest.mark.parametrize("engine", ["container", pytest.param("microvm", marks=pytest.mark.slow)])
async def test_a_model_is_told_what_needs_a_microvm(stdio, tiny, engine):
    async with stdio("--image", TINY, "--engine", engine) as model:
        shown = await model.call("bash", command="unshare -U true")
    assert ("--engine microvm" if engine == "container" else "Exit code 0") in shown
