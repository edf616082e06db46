"""Panes, `agent run` and `mcp --project` set a sandbox up in the same way."""

import asyncio
import contextlib
import json
import uuid

import anyio
import pytest
from mcp import Client, StdioServerParameters

import pinfold
from pinfold.cli.changes import projects
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.outcome import UsageError
from tests.support.models import Reply, ScriptedModel, in_order
from tests.support.server import eventually
from tests.support.tmux import PINFOLD
from tests.system.panes.developer import sh

PROJECT = """
vcpus = 1
ports = [3000]
exclude = ["private/"]
include = [".env"]
allow = ["far.test"]
pass_env = ["MINE"]
secrets = ["api.test:Key=$MINE"]
env = {MODE = "file", LEVEL = "file"}
setup = {run = "mkdir -p deps; cat /proc/sys/kernel/random/uuid > deps/stamp"}
"""


@contextlib.asynccontextmanager
async def mcp_client(dev, *flags):
    arguments = ["mcp", "--project", str(dev.root), *flags]
    command = StdioServerParameters(command=str(PINFOLD), args=arguments, env=dev.env, cwd=dev.home)
    async with Client(command) as client:
        yield client


class Ways:
    """Starts a sandbox with each command, and gives it with the command that applies its work."""

    def __init__(self, dev, model):
        self.dev, self.runs = dev, []
        model.script = in_order(Reply("Done."))
        self.commands = {
            "pane": ("pane", "start", "-yd", "--agent", "shell"),
            "run": ("agent", "run", "Look", "--upload", "--idle-timeout", "0s", "--model", "any"),
            "mcp": ("mcp", "--project", "."),
        }
        self.commands["run"] += ("--base-url", f"{model.url}/v1")

    def pane(self, *flags):
        name = self.dev.pinfold(*self.commands["pane"], *flags).stdout.strip()
        return self.dev.sandbox(name), ("pane", "apply", name)

    def run(self, *flags):
        self.dev.pinfold(*self.commands["run"], *flags)
        run = json.loads(self.dev.pinfold("agent", "ls", "--json").stdout)[0]
        self.runs.append(run["id"])
        # This waits for the worker to stop the sandbox and leave.
        sandbox = self.dev.sandbox(run["workspace"])
        eventually(lambda: sandbox.refresh().status == "stopped", within=120)
        return sandbox, ("agent", "apply", run["id"])

    def mcp(self, *flags):
        async def first_call():
            async with mcp_client(self.dev, "--on-exit", "keep", *flags) as client:
                result = await client.call_tool("bash", {"command": "true"})
                assert not result.is_error, result.content

        before = self.dev.statuses()
        asyncio.run(first_call())
        [name] = self.dev.statuses().keys() - before.keys()
        return self.dev.sandbox(name), ("pane", "apply", name)

    def each(self, *flags):
        return (way(*flags) for way in (self.pane, self.run, self.mcp))


@pytest.fixture
def ways(dev):
    with ScriptedModel() as model:
        yield (made := Ways(dev, model))
    for run in made.runs:
        dev.pinfold("agent", "rm", "--force", run)


def reach(sandbox):
    return set(sandbox.info.raw["networkPolicy"].get("allowedDomains", ()))


def applied(dev, apply):
    return json.loads(dev.pinfold(*apply, "--yes", "--json").stdout)["result"]


def test_all_three_follow_the_project_file_and_share_one_setup_and_one_state(dev, ways):
    dev.write({"pinfold.toml": PROJECT, ".gitignore": "deps/\n", "private/a": "", ".env": "A=1\n"})
    dev.git("tag", "v1")
    dev.env["MINE"] = "mine"
    flags = ("--trust", "--history", "--env", "LEVEL=flag", "--memory", "1G", "--tag", "team=a")
    look = "echo $MINE $MODE $LEVEL $(git config user.name) $(git tag) $(ls -A)"
    stamps, policies = set(), []
    for number, (sandbox, apply) in enumerate(ways.each(*flags)):
        seen = "mine file flag Zoë O'Dev v1 .env .git .gitignore deps notes.txt pinfold.toml src\n"
        assert sh(sandbox, look) == seen
        info = sandbox.refresh()
        assert (info.vcpus, info.memory, info.tags["team"]) == (1, 2**30, "a")
        assert (info.ports, info.private_previews) == ((3000,), True)
        stamps.add(sh(sandbox, f"echo {number} > /tmp/work; cat deps/stamp"))
        policies.append(reach(sandbox))
        sh(sandbox, "cp /tmp/work src/work")
        assert applied(dev, apply) == "applied"
        assert (dev.root / "src/work").read_text() == f"{number}\n"
        (dev.root / "src/work").unlink()
    assert len(stamps) == 1
    assert policies[0] == policies[1] == policies[2] > {"far.test", "api.test"}
    assert len([*dev.state.glob("transfers/links/*.json")]) == 3


@pytest.mark.parametrize("way", ["pane", "run", "mcp"])
def test_none_gives_a_project_file_anything_unasked(dev, ways, way):
    dev.write({"pinfold.toml": f'image = "any"\n{PROJECT}', ".env": "A=1\n"})
    before = {each.name for each in pinfold.Sandbox.list(client=dev.client)}
    refused = dev.pinfold(*ways.commands[way], code=1, MINE="mine")
    for request in ("far.test", "variable MINE", "secret api.test", "upload .env", "image any"):
        assert request in refused.stderr
    assert ("--trust" in refused.stderr, refused.stdout) == (True, "")
    assert {each.name for each in pinfold.Sandbox.list(client=dev.client)} == before


@pytest.mark.anyio
async def test_mcp_goes_by_a_yes_at_a_terminal_and_keeps_unapplied_work(dev):
    dev.write({"pinfold.toml": "pass_env = ['MINE']\n", "src/.env": ""})
    dev.env |= {"MINE": "mine", "OTHER": "other"}
    window = dev.tmux.pinfold("mcp", "--project", str(dev.root))
    window.shows("Allow that")
    window.enter("y")
    window.shows("Waiting for an MCP client")
    window.keys("C-d")
    window.ended(0)
    assert not dev.sandboxes()

    async with mcp_client(dev) as client:

        async def call(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        assert "a copy of the user's repository" in client.instructions
        dev.write({"pinfold.toml": "pass_env = ['MINE', 'OTHER']\n"})
        async with anyio.create_task_group() as impatient:
            impatient.start_soon(lambda: call("bash", command="true"))
            await anyio.to_thread.run_sync(eventually, dev.sandboxes)
            impatient.cancel_scope.cancel()
        first = await call("bash", command="echo got=$MINE$OTHER. | tee work")
        assert "got=mine." in first
        [name] = dev.statuses()
        assert f"pinfold pane diff {name}" in await call("sandbox_delete", name="main")
        dev.pane("apply", "--yes", name)
        assert await call("sandbox_delete", name="main") == "Deleted main."
        assert "`src/.env`: environment files" in await call("bash", command="true")
        await call("sandbox_delete", name="main")
    assert not dev.statuses()
    assert "variable OTHER" in dev.pinfold("mcp", "--project", ".", code=1).stderr
    assert "outlive" in dev.pinfold("mcp", "--project", ".", "--on-exit", "delete", code=2).stderr
    assert "need --project" in dev.pinfold("mcp", "--history", code=2).stderr


@pytest.mark.parametrize(
    ("way", "setup"),
    [("pane", ""), ("run", "setup.run = 'cp deps/kept deps/copy'"), ("mcp", "")],
    ids=["pane", "run", "mcp"],
)
def test_a_snapshot_gives_its_tools_ignored_files_and_policy(dev, ways, way, setup):
    dev.write({"pinfold.toml": f"image = 'unused'\n{setup}", ".gitignore": "deps/\n"})
    policy = pinfold.NetworkPolicy(domains=["only.test"])
    with pinfold.Sandbox.create(network=policy, client=dev.client) as source:
        source.run("mkdir /workspace; chown 1000 /workspace", shell=True, sudo=True, check=True)
        sh(source, "git init -q; mkdir deps old; touch ~/tool deps/kept stale old/hidden")
        sh(source, "echo hidden > old/.gitignore; echo old > notes.txt")
        sh(source, "git init -q deps; git init -q src")
        snapshot = source.snapshot()
    sandbox, apply = getattr(ways, way)("--from-snapshot", snapshot.id)
    assert sh(sandbox, "echo $(ls -A)") == ".git .gitignore deps notes.txt pinfold.toml src\n"
    found = sh(sandbox, "cat ~/tool && echo $(ls deps) $(cat notes.txt)")
    assert found == f"{'copy ' * bool(setup)}kept one two three\n"
    assert sh(sandbox, "echo */.git") == "deps/.git\n"
    assert reach(sandbox) == {"only.test"}
    assert applied(dev, apply) == "no-changes"
    snapshot.delete(when_unused=True)


def test_a_snapshot_with_memory_brings_no_process_into_the_new_files(dev, monkeypatch):
    pinfold.Engines.prepare_pausing(client=dev.client)
    with pinfold.Sandbox.create(pausable=True, memory="256M", client=dev.client) as source:
        source.start(["sleep", "4321"])
        snapshot = source.snapshot(with_memory=True)
    sandbox = dev.start("shell", "--from-snapshot", snapshot.id)
    assert "4321" not in sh(sandbox, "cat /proc/[0-9]*/cmdline || :")
    monkeypatch.setattr(projects, "connect", lambda: dev.client)
    with pytest.raises(UsageError, match="leave out --pausable"):
        projects.without_processes(SandboxFlags(snapshot=snapshot.id, pausable=True))
    snapshot.delete(when_unused=True)


def test_a_snapshots_link_to_a_drive_costs_the_drive_nothing(dev):
    drive = pinfold.Drive.get_or_create(f"pane-{uuid.uuid4().hex[:8]}", client=dev.client)
    with pinfold.Sandbox.create(mounts={"/data": drive}, client=dev.client) as source:
        source.run("echo only > /data/copy; ln -s /data /workspace", shell=True, sudo=True)
        snapshot = source.snapshot(stop=True)
    flags = ("--from-snapshot", snapshot.id, "--mount", f"{drive.name}:/data")
    started = dev.pane("start", "-yd", "-a", "shell", *flags)
    assert "keeps only what git ignores" in started.stderr
    name = started.stdout.strip()
    assert sh(dev.sandbox(name), "ls -A /data; head -1 notes.txt") == "copy\none\n"
    dev.pane("rm", "--force", name)
    drive.delete()
    snapshot.delete(when_unused=True)


@pytest.mark.anyio
async def test_mcp_deletes_no_pane_that_it_cannot_check_and_leaves_none_that_it_cannot_use(dev):
    async with mcp_client(dev, "--workdir", "late") as client:
        assert (await client.call_tool("bash", {"command": "true"})).is_error
        assert not dev.statuses()
        dev.write({"late/file": ""})
        assert not (await client.call_tool("bash", {"command": "echo only > work"})).is_error
        [name], [record] = dev.statuses(), dev.state.glob("panes/*.json")
        record.rename(aside := dev.home / "record")
        assert (await client.call_tool("sandbox_delete", {"name": "main"})).is_error
        aside.rename(record)
    assert "+only" in dev.pane("diff", name).stdout


def test_a_whole_policy_on_the_command_line_leaves_out_the_project_files(dev, ways):
    dev.write({"pinfold.toml": "allow = ['far.test']\nsecrets = ['api.test:Key=$HOME']\n"})
    assert reach(ways.pane("--network", "deny-all", "--allow", "mine.test")[0]) == {"mine.test"}


def test_a_replaced_pane_keeps_its_flags_and_its_drive(dev):
    drive = pinfold.Drive.get_or_create(f"pane-{uuid.uuid4().hex[:8]}", client=dev.client)
    mount = ("--mount", f"{drive.name}:/data")
    dev.write({"vars": "FILED=yes\n"}, under=dev.home)
    dev.env["MY_TOKEN"] = "hush"
    variables = ("--env-file", "../home/vars", "--env", "MY_TOKEN=hush")
    sandbox = dev.start("shell", *mount, *variables, "--public-previews")
    assert "hush" not in next(dev.state.glob("panes/*.json")).read_text()
    sh(sandbox, "echo kept > /data/file")
    dev.pane("replace", "-yd", sandbox.name, cwd=dev.home)
    replaced = dev.sandbox(sandbox.name)
    assert sh(replaced, "echo $FILED | tee -a /data/file; cat /data/file") == "yes\nkept\nyes\n"
    assert (sh(replaced, "echo $MY_TOKEN"), replaced.info.private_previews) == ("hush\n", False)

    for flags, said in [
        (("--mount", f"{drive.name}:/workspace/data"), "overlap the project's files"),
        (("--tag", "pane-starting=yes"), "tags of its own"),
    ]:
        assert said in dev.pane("start", "-yd", "-a", "shell", *flags, code=1).stderr
    assert "one writer" in dev.pane("race", "-yd", *["-a", "shell"] * 2, *mount, code=2).stderr
    dev.pane("rm", "--force", sandbox.name)
    drive.delete()


@pytest.mark.slow
def test_all_that_a_project_runs_is_on_the_engine_that_was_asked_for(dev, ways):
    probe = "unshare -U true"  # A container refuses it.
    agent = f"[agents.mine]\nlaunch = ['cat']\ninstall = '{probe} # {uuid.uuid4()}'\n"
    dev.write({"pinfold.toml": f"setup.run = '{probe}'\n{agent}"})
    started = [sandbox for sandbox, _ in ways.each("--engine", "microvm")]
    started.append(dev.start("mine", "--engine", "microvm"))
    assert {sandbox.info.engine for sandbox in started} == {"microvm"}
    assert "The set-up failed" in dev.pinfold(*ways.commands["pane"], code=1).stderr
