"""The real agents. They are installed where only the registries are in reach, and run only in the
made-up internet."""

from pathlib import Path

import pytest

import pinfold
from pinfold.panes import installs
from pinfold.panes.agents import BUILT_IN
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects.store import LocalStore
from tests.support.models import Call, Reply, ScriptedModel
from tests.support.probes import files_with
from tests.support.subscriptions import Providers, holders
from tests.support.tmux import settles
from tests.system.panes.developer import sh

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ARCHIVES = Path("/var/cache/pinfold-tests")
KEY = "sk-real-0123456789-never-inside"
TASK = "--add 'four' to $(the) notes"
EDIT = "echo four >> /workspace/notes.txt"
FIRST_SCREENS = {
    "claude": "bypass permissions",
    "codex": "OpenAI Codex",
    "opencode": "Ask anything",
}
SHELL_CALLS = (
    Call("Bash", command=EDIT),
    Call("exec_command", cmd=EDIT),
    Call("bash", command=EDIT, description="Add a line"),
)


def script(request):
    call = next((each for each in SHELL_CALLS if each.name in request.tools), None)
    if call is None:
        return Reply("Add a line")
    return Reply("The notes now end in four.") if request.results else Reply("Adding it.", call)


@pytest.fixture
def archive(name, start_server, monkeypatch, tmp_path):
    drive = installs.drive_name(BUILT_IN[name], None)
    if not (path := ARCHIVES / f"{drive}.pinfold").exists():
        monkeypatch.setenv("PINFOLD_PANES_HOME", str(tmp_path / "installer"))
        server = start_server("[network]", image=False)
        server.cli("setup")
        client = pinfold.Client(url=server.connect().url, token=server.token)
        installs.installed(LocalStore(), client, BUILT_IN[name], ProjectEnvironment(None), print)
        ARCHIVES.mkdir(exist_ok=True)
        pinfold.Drive.get(drive, client=client).export(path)
    return path


@pytest.fixture
def installed(archive, online_dev):
    drive = pinfold.Drive.import_archive(archive, name=archive.stem, client=online_dev.client)
    yield
    for sandbox in online_dev.sandboxes():
        sandbox.delete()
    drive.delete()


@pytest.mark.parametrize("name", FIRST_SCREENS)
def test_an_agent_edits_a_file_through_the_brokered_key(name, installed, online, online_dev):
    dev, model = online_dev, ScriptedModel(script, unique_ids=True)
    online.internet.dns.add("models.test")
    url = f"https://models.test:{online.internet.serve(0, model.handle, tls=True)}"
    if name == "codex":
        # For its default model it sends tools in a form that the scripted one does not read.
        dev.write({"pinfold.toml": '[agents.codex]\nargs = ["--model", "scripted"]'})
        dev.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{url}/v1"}
    else:
        dev.env |= {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": url}

    dev.write({".env": "A=1\n"})

    # With nobody to answer its questions to the terminal, and then with no conversation to resume.
    dev.start(name, "--name", "idle")
    dev.window("attach", "idle").shows(FIRST_SCREENS[name])
    dev.pane("stop", "idle")
    dev.window("attach", "idle").shows(FIRST_SCREENS[name])
    dev.pane("rm", "--yes", "idle")

    window = dev.window("start", "--yes", "--agent", name, "--name", "real", f"--prompt={TASK}")
    print(window.shows("now end in four"))
    assert any(TASK in text for each in model.requests for text in each.texts("user"))
    assert any("`.env`: environment files" in str(each.body) for each in model.requests)
    assert all(KEY in str(each.headers.values()) for each in model.requests)
    sandbox = dev.sandbox("real")
    places = "/workspace /vercel /tmp /var/tmp /etc /run /proc/[0-9]*/environ /proc/[0-9]*/cmdline"
    search = sandbox.run(f"grep -rlsF -D skip -f - {places}", shell=True, sudo=True, stdin=KEY)
    assert not search.stdout
    reached = {each.host for each in sandbox.network.log() if each.sent_bytes and each.brokered}
    assert reached == {"models.test"}
    assert sh(sandbox, "git status --short") == " M notes.txt\n"
    settles(dev.statuses, {"real": "waiting"})

    dev.pane("stop", "real")
    dev.window("attach", "real").shows("now end in four")
    dev.pane("apply", "--yes", "real")
    assert (dev.root / "notes.txt").read_text().endswith("three\nfour\n")


@pytest.mark.parametrize("name", FIRST_SCREENS)
def test_panes_of_an_agent_share_a_subscription_that_none_holds(
    name, installed, online, online_dev
):
    dev = online_dev

    def log_in():
        window = dev.window("login", name)
        if name == "claude":
            window.shows("Paste code")
            window.keys("code#state", "Enter")
        assert f"Panes of {name} use this login" in window.ended(0)
        return providers.grants[-1]

    def start(pane):
        window = dev.window("start", "-y", "-a", name, "--name", pane, f"--prompt=ping-{pane}")
        window.shows(f"pong-{pane}")
        return window

    def ask(window, word, answer=None):
        window.keys("-l", f"ping-{word}")
        window.shows(f"ping-{word}")
        # An agent that is still starting ignores the key.
        wanted = answer or f"pong-{word}"
        print(settles(lambda: (window.keys("Enter"), window.text())[1], lambda it: wanted in it))

    def restart(pane):
        """Codex keeps a WebSocket open, whose token is checked only when it opens."""
        dev.pane("stop", pane)
        window = dev.window("attach", pane)
        settles(window.text, lambda screen: f"pong-{pane}" in screen or "tty restored" in screen)
        return window

    with Providers(online.internet) as providers:
        grant = log_in()
        first = start("first")
        grant.access = "expired"
        start("second")
        ask(first, "again")
        ask(restart("first"), "later")
        assert len(providers.refreshes) == 1
        assert [holders(providers, each) for each in dev.sandboxes()] == ["", ""]
        assert files_with(online.home, *providers.tokens) == []

        grant.is_revoked = True
        second, fix = restart("second"), f"pinfold pane login {name}"
        if name == "codex":  # It exits if it cannot look its workspace up.
            assert fix in second.ended(1)
            log_in()
            second = restart("second")
        else:
            ask(second, "revoked", fix)
            log_in()
        ask(second, "healed")
