"""The plugin, with real panes and a scripted `herdr`."""

import contextlib
import json
import shlex
import subprocess
import sys
import tomllib

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.server import eventually
from tests.support.tmux import PINFOLD
from tests.system.panes.developer import sh

PLUGIN = CHECKOUT / "herdr-plugin"
MANIFEST = tomllib.loads((PLUGIN / "herdr-plugin.toml").read_text())
MARK = "HERDR_SANDBOX_RESULT: "
SCRIPTED = CHECKOUT / "tests/system/panes/scripted_herdr.py"


class Herdr:
    """Runs the manifest's commands as Herdr does, with tmux windows for panes and popups."""

    def __init__(self, dev, session="default"):
        self._dev, self._session = dev, dev.home / f"{session}.json"
        self._session.write_text(json.dumps({"panes": {"w1:p1": {}}, "calls": [], "toasts": False}))
        (program := dev.home / "herdr").write_text(f"#!{sys.executable} -S\n{SCRIPTED.read_text()}")
        program.chmod(0o755)
        self.configure(agent="shell")
        self._env = {
            "HERDR_BIN_PATH": str(program),
            "HERDR_SOCKET_PATH": str(self._session),
            "HERDR_PLUGIN_ID": MANIFEST["id"],
            "HERDR_PLUGIN_CONFIG_DIR": str(dev.home),
            "HERDR_PLUGIN_STATE_DIR": str(dev.home / "plugin"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def configure(self, **config):
        (self._dev.home / "config.json").write_text(json.dumps({"pinfold": PINFOLD, **config}))

    @contextlib.contextmanager
    def session(self):
        """The state of the session, to change as its user would."""
        state = json.loads(self._session.read_text())
        yield state
        self._session.write_text(json.dumps(state))

    def act(self, action, focused="w1:p1", cwd=None):
        context = {"focused_pane_id": focused, "focused_pane_cwd": str(cwd or self._dev.root)}
        env = self._dev.env | self._env | {"HERDR_PLUGIN_CONTEXT_JSON": json.dumps(context)}
        [argv] = [each["command"] for each in MANIFEST["actions"] if each["id"] == action]
        done = subprocess.run(argv, cwd=PLUGIN, env=env, capture_output=True, text=True)
        assert done.stdout.startswith(MARK), done.stderr
        result = json.loads(done.stdout.splitlines()[0].removeprefix(MARK))
        assert (result["schemaVersion"], result["action"]) == (1, action)
        assert result["ok"] == (done.returncode == 0)
        return result

    def calls(self, *verb):
        calls = json.loads(self._session.read_text())["calls"]
        return [call for call in calls if tuple(call[: len(verb)]) == verb]

    def last(self, *verb):
        return self.calls(*verb)[-1]

    def _window(self, directory, line):
        return self._dev.tmux.open(f"cd {shlex.quote(str(directory))}; {line}; exec cat", (140, 40))

    def typed_pane(self):
        split = self.last("pane", "split")
        return self._window(split[split.index("--cwd") + 1], self.last("pane", "run")[3])

    def popup(self, action):
        assert self.act(action)["phase"] == "asking"
        return self.last_popup()

    def last_popup(self):
        call = self.last("plugin", "pane", "open")
        [entry] = [e for e in MANIFEST["panes"] if e["id"] == call[call.index("--entrypoint") + 1]]
        given = [call[n + 1] for n, word in enumerate(call) if word == "--env"]
        own = [f"{name}={value}" for name, value in self._env.items()]
        return self._window(PLUGIN, shlex.join(["env", *own, *given, *entry["command"]]))


@pytest.fixture
def herdr(dev):
    return Herdr(dev)


def test_a_pane_from_start_to_delete(dev, herdr):
    name = herdr.act("start", cwd=dev.root / "src")["pane"]
    assert "HERDR_AGENT=shell" in herdr.last("pane", "run")[3]
    window = herdr.typed_pane()
    window.shows("Upload these?")
    window.enter("y")
    window.shows("/workspace/src$")
    assert "HERDR" not in sh(dev.sandbox(name), "echo new > new.txt; env")

    assert herdr.act("reconnect")["result"] == "already-attached"
    herdr.last_popup().shows("open already")

    with herdr.session() as session:
        session["panes"]["w2:p1"] = session["panes"].pop("w1:p2")
    assert herdr.act("stop", "w2:p1", cwd=dev.home)["pane"] == name
    assert "Its files are kept." in herdr.last_popup().shows(f"Stopped {name}")
    assert herdr.act("reconnect")["panes"] == [name]
    herdr.typed_pane().shows("/workspace/src$")

    popup = herdr.popup("delete")
    assert "new.txt" in popup.shows("Type DELETE")
    popup.enter("yes")
    popup.shows('"result": "cancelled"')

    popup = herdr.popup("apply")
    popup.shows("Change 1 file")
    popup.enter("y")
    popup.shows('"result": "applied"')
    assert (dev.root / "new.txt").exists()

    popup = herdr.popup("delete")
    popup.shows("Type DELETE")
    popup.enter("DELETE")
    popup.shows('"result": "deleted"')
    assert not dev.sandboxes()


@pytest.mark.slow
def test_replace_needs_the_word_in_time(dev, herdr):
    assert herdr.act("setup")["result"] == "ready"
    sh(dev.start("shell", "--name", "old"), "touch lost")
    popup = herdr.popup("replace")
    popup.shows("Type DELETE")
    eventually(lambda: '"result": "cancelled"' in popup.text(), within=120)
    popup = herdr.popup("replace")
    popup.shows("Type DELETE")
    popup.enter("DELETE")
    popup.shows("Upload these?")
    popup.enter("y")
    popup.shows('"result": "replaced"')
    assert not dev.sandbox("old").files.exists("/workspace/lost")
    dev.start()
    assert herdr.act("delete")["errorKind"] == "ambiguous"


def test_a_pane_id_that_another_session_or_a_closed_tab_had_means_nothing(dev, herdr):
    def open_agent(session, root, name):
        dev.start("shell", "--name", name, cwd=root)
        assert session.act("reconnect", cwd=root)["panes"] == [name]
        assert session.last("pane", "run")[2] == "w1:p2"

    dev.git("clone", "-q", ".", str(elsewhere := dev.home / "elsewhere"))
    open_agent(herdr, dev.root, "ours")
    open_agent(second := Herdr(dev, "second"), elsewhere, "theirs")
    assert herdr.act("info", "w1:p2")["pane"] == "ours"
    assert second.act("info", "w1:p2", cwd=elsewhere)["pane"] == "theirs"

    assert herdr.act("info", "w1:p2", cwd=elsewhere)["pane"] == "theirs"  # Its shell has moved.

    with second.session() as session:  # Its tab closes, and a shell named by the user gets the id.
        session["panes"]["w1:p2"] = {"label": "theirs"}
    assert second.act("stop", "w1:p2", cwd=dev.home)["errorKind"] == "no_pane"
    assert second.act("stop", "w1:p2")["pane"] == "ours"
    assert dev.sandbox("theirs").refresh().status == "running"


def test_an_apply_that_leaves_a_change_out_is_no_success(dev, herdr):
    sh(dev.start(), "mkdir .hg; touch .hg/hgrc new.txt")
    popup = herdr.popup("apply")
    popup.shows("Change 1 file")
    popup.enter("y")
    assert ".hg/hgrc" in popup.shows('"ok": false, "result": "left-out"')


def test_a_failure_is_shown_in_a_popup_unless_toasts_are_on(herdr):
    herdr.configure(agnet="codex")
    assert herdr.act("start")["errorKind"] == "config"
    herdr.last_popup().shows("The nearest is 'agent'")

    with herdr.session() as session:
        session["toasts"], session["calls"] = True, []
    herdr.act("start")
    assert "The nearest is 'agent'" in herdr.last("notification", "show")[4]
    assert not herdr.calls("plugin", "pane", "open")
