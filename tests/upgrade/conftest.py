"""A home that an earlier release filled, under today's server; and its backup, restored."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pinfold
from pinfold.model.units import DAY_MS
from tests.support import leftovers, oci
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, SNAPSHOTS
from tests.support.models import Call, Reply, ScriptedModel, in_order
from tests.support.network import Internet
from tests.support.online import NETWORK
from tests.support.server import Server, eventually
from tests.support.subscriptions import Providers
from tests.upgrade import fill, releases

_SETTINGS = f'{NETWORK}[defaults]\ntimeout = "2h"\nvcpus = 1\n'
_PROJECT = f"""image = "{fill.IMAGE}"
[agents.mine]
launch = ["sh", "-c", "echo from-pane > pane.txt; echo fresh; exec cat"]
resume = ["sh", "-c", "echo resumed; exec cat"]
"""
# The last step of `pane login`, whose others need the real Codex.
_KEEP_LOGIN = """
import pathlib, sys, pinfold
from pinfold.panes import logins, project, state
pane, found = pinfold.Sandbox.get("pane"), project.load_project(pathlib.Path.cwd())
pane.run("mkdir ~/.codex; cat > ~/.codex/auth.json", shell=True, stdin=sys.argv[1], check=True)
logins.Login(state.State(), found, found.find_agent("codex")).keep(pane)
pane.run("rm -r ~/.codex", shell=True, check=True)
"""
_NOT_INHERITED = ("ANTHROPIC_", "OPENAI_", "GOOGLE_", "GEMINI_", "GIT_", "XDG_", "HERDR_", "TMUX")


class Site:
    """A server and its user, who has a home directory with a repository in it."""

    def __init__(self, server, directory, internet):
        self.server, self.directory, self.internet = server, directory, internet
        self.repository = directory / "shop"
        self.env = {k: v for k, v in server.env.items() if not k.startswith(_NOT_INHERITED)}
        self.env["HOME"] = str(directory)
        self.python = sys.executable

    def run(self, *argv, cwd=None, code=0):
        done = subprocess.run(
            argv,
            cwd=cwd or self.repository,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def cli(self, *arguments, **options):
        return self.run(self.python, "-m", "pinfold", *arguments, **options)

    def client(self, token=None):
        return pinfold.Client(url=self.server.url, token=token or self.server.token)

    def sandbox(self, name, token=None):
        return pinfold.Sandbox.get(name, client=self.client(token))

    def records(self):
        """Return all that the API lists, by kind and then by name or id."""
        api = self.server.api
        lists = {
            "sandboxes": (SANDBOXES, "name"),
            "sessions": (f"{SANDBOXES}/sessions", "id"),
            "snapshots": (SNAPSHOTS, "id"),
            "drives": (DRIVES, "name"),
            "tokens": (f"{EXTRAS}/tokens", "id"),
            "entries": (f"{EXTRAS}/audit", "id"),
        }
        return {
            kind: {each[key]: each for each in api.everything(path, kind)}
            for kind, (path, key) in lists.items()
        }


def _image():
    """Busybox with the host's git and curl. A built-in image would take minutes to back up."""
    programs = {f"/bin/{name}": shutil.which(name) for name in ("git", "curl")}
    needs = subprocess.check_output(["ldd", *programs.values()], text=True)
    libraries = {path: path for path in re.findall(r"(/\S+) \(0x", needs)}
    files = {path: Path(source).read_bytes() for path, source in (programs | libraries).items()}
    # A pane's policy asks these three where their registries are.
    for name in ("python3", "npm", "apt-get"):
        files[f"/bin/{name}"] = "#!/bin/sh\necho https://registry.test/\n"
    entries = [oci.file(path[1:], content, mode=0o755) for path, content in files.items()]
    entries += [oci.directory("var/tmp", mode=0o1777), oci.directory("workspace", uid=1000)]
    return oci.busybox_archive(files=entries)


def _fill(site):
    directory, home = site.directory, site.server.home
    (directory / "image.tar").write_bytes(_image())
    (directory / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    site.repository.mkdir()
    (site.repository / "pinfold.toml").write_text(_PROJECT)
    site.run("sh", "-ec", "git init -q; git add .; git commit -qm First")
    # As `setup` would leave them, which cannot run where there are no packages to fetch.
    (home / "pinfold-home").touch()
    findings = {"format": 1, "extra_cas": [site.internet.ca.pem]}
    (home / "network.json").write_text(json.dumps(findings))

    site.cli("server", "start")
    site.server.connect()
    site.made = json.loads(site.run(site.python, fill.__file__, cwd=directory))
    flags = ("--agent", "mine", "--name", "pane", "--env", "GIVEN=then", "--port", "3111")
    site.cli("pane", "start", "--yes", "--trust", "--detach", "--allow", "app.test", *flags)
    site.providers = Providers(site.internet)
    site.run(site.python, "-c", _KEEP_LOGIN, site.providers.log_in("openai").codex_file())
    model = ("--model", "scripted", "--base-url", f"{site.model.url}/v1")
    # Its worker leaves when it is idle, so that today's code is what goes on with the run.
    sandbox = ("--image", fill.IMAGE, "--idle-timeout", "1s")
    site.cli("agent", "run", "Write a file", "--yes", *sandbox, *model)
    eventually(lambda: site.server.api.get(SANDBOXES)["sandboxes"][0]["status"] == "stopped")
    # The default 30 days of these have passed, and no collection has come yet.
    leftovers.change(
        home,
        f"UPDATE snapshots SET last_used_at = last_used_at - {31 * DAY_MS} "
        f"WHERE sandbox_name = 'closed' AND id != '{site.made['brief']}'",
    )
    site.before = site.records()
    site.settings = (home / "config.toml").read_text()
    site.cli("backup", directory / "backup.pinfold")


def _remove(server):
    assert "Traceback" not in (log := server.remove()), log


@pytest.fixture(scope="module", params=releases.RELEASES, ids=lambda commit: commit[:7])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def upgraded(release):
    with contextlib.ExitStack() as stack:
        directory, python = stack.enter_context(releases.installed(release))
        internet = stack.enter_context(Internet())
        for name in ("app.test", "api.test", "other.test"):
            internet.dns.add(name)
        stack.enter_context(internet.host.entered())
        site = Site(Server(_SETTINGS), directory, internet)
        stack.callback(_remove, site.server)
        write = Call("bash", command="echo from-agent > agent.txt")
        site.model = stack.enter_context(ScriptedModel(in_order(Reply("", write), Reply("Done."))))
        site.python = python
        _fill(site)
        site.old_gateway = site.server.gateway_pid()

        site.python = sys.executable
        site.cli("server", "restart")
        shutil.rmtree(directory / "release")
        site.server.connect().api.post(f"{EXTRAS}/gc")
        site.after = site.records()
        yield site


@pytest.fixture(scope="module")
def restored(upgraded):
    site = Site(Server(NETWORK), upgraded.directory, upgraded.internet)
    try:
        site.made, site.before = upgraded.made, upgraded.before
        site.cli("restore", upgraded.directory / "backup.pinfold")
        site.server.start().api.post(f"{EXTRAS}/gc")
        site.after = site.records()
        yield site
    finally:
        _remove(site.server)


@pytest.fixture(params=["upgraded", "restored"])
def either(request, upgraded, restored):
    return upgraded if request.param == "upgraded" else restored
