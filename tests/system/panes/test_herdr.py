"""The plugin, with real panes and a scripted `herdr`."""

import json
import shlex
import subprocess
import tomllib

import pytest

from tests.support.checkout import CHECKOUT
from tests.support.server import eventually
from tests.support.tmux import PINFOLD
from tests.system.panes.developer import sh

PLUGIN = CHECKOUT / "herdr-plugin"
MANIFEST = tomllib.loads((PLUGIN / "herdr-plugin.toml").read_text())
MARK = "HERDR_SANDBOX_RESULT: "
SCRIPTED = """#!/bin/sh
printf '%s\\0' "$@" >> "$0.calls"; echo >> "$0.calls"
[ "$1 $2" != "pane split" ] || echo '{"result": {"pane": {"pane_id": "w1:p2"}}}'
"""


class Herdr:
    """Runs the manifest's commands as Herdr does, with tmux windows for panes and popups."""

    def __init__(self, dev):
        self._dev, self._program = dev, dev.home / "herdr"
        self._program.write_text(SCRIPTED)
        self._program.chmod(0o755)
        self.configure(agent="shell")
        self._env = {
            "HERDR_BIN_PATH": str(self._program),
            "HERDR_PLUGIN_ID": MANIFEST["id"],
            "HERDR_PLUGIN_CONFIG_DIR": str(dev.home),
            "HERDR_PLUGIN_STATE_DIR": str(dev.home / "plugin"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }

    def configure(self, **config):
        (self._dev.home / "config.json").write_text(json.dumps({"pinfold": PINFOLD, **config}))

    def _run(self, section, key, value, **env):
        [entry] = [each for each in MANIFEST[section] if each[key] == value]
        env |= self._dev.env | self._env
        return subprocess.run(entry["command"], cwd=PLUGIN, env=env, capture_output=True, text=True)

    def act(self, action, focused="w1:p1", cwd=None):
        context = {"focused_pane_id": focused, "focused_pane_cwd": str(cwd or self._dev.root)}
        done = self._run("actions", "id", action, HERDR_PLUGIN_CONTEXT_JSON=json.dumps(context))
        assert done.stdout.startswith(MARK), done.stderr
        result = json.loads(done.stdout.splitlines()[0].removeprefix(MARK))
        assert (result["schemaVersion"], result["action"]) == (1, action)
        assert result["ok"] == (done.returncode == 0)
        return result

    def emit(self, event, **data):
        document = json.dumps({"event": event, "data": data})
        done = self._run(
            "events", "on", event, HERDR_PLUGIN_EVENT=event, HERDR_PLUGIN_EVENT_JSON=document
        )
        assert not done.returncode, done.stderr

    def last(self, *verb):
        lines = self._program.with_suffix(".calls").read_text().split("\0\n")
        calls = [line.split("\0") for line in lines]
        return [call for call in calls if tuple(call[: len(verb)]) == verb][-1]

    def _window(self, directory, line):
        return self._dev.tmux.open(f"cd {shlex.quote(str(directory))}; {line}; exec cat", (140, 40))

    def typed_pane(self):
        split = self.last("pane", "split")
        return self._window(split[split.index("--cwd") + 1], self.last("pane", "run", "w1:p2")[3])

    def popup(self, action):
        assert self.act(action)["phase"] == "asking"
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

    herdr.emit("pane.moved", previous_pane_id="w1:p2", pane={"pane_id": "w2:p1"})
    assert herdr.act("stop", "w2:p1", cwd=dev.home)["pane"] == name
    herdr.emit("pane.closed", pane_id="w2:p1")
    assert herdr.act("info", "w2:p1", cwd=dev.home)["errorKind"] == "no_pane"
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


def test_a_failure_has_a_result_line_too(herdr):
    herdr.configure(agnet="codex")
    result = herdr.act("start")
    assert result["errorKind"] == "config"
    assert "The nearest is 'agent'" in herdr.last("notification", "show")[4]
