"""The actions. They have no terminal, so whatever asks a question runs in a pane or a popup."""

import contextlib
import json
import os
import shlex
from pathlib import Path

from programs import FailureError, herdr, output_of
from settings import Bindings, load_config

# The shell of a new pane has not the plugin's environment. A token is never typed into it.
_CARRIED = ("PINFOLD_HOME", "PINFOLD_URL", "PINFOLD_CONTEXT", "PINFOLD_PANES_HOME")


def notify(title, body):
    with contextlib.suppress(FailureError):
        herdr("notification", "show", title, "--body", body, "--sound", "none")


class Actions:
    """Each returns the fields of its result line."""

    def __init__(self):
        context = json.loads(os.environ.get("HERDR_PLUGIN_CONTEXT_JSON") or "{}")
        self._focused = context.get("focused_pane_id")
        self._cwd = context.get("focused_pane_cwd") or context.get("workspace_cwd")
        self._config, self._bindings = load_config(), Bindings()

    def setup(self):
        notify("Pinfold is ready", f"Panes on the server: {len(self._panes())}")
        return {"result": "ready"}

    def start(self):
        agent = self._config["agent"]
        name = f"{agent}-{os.urandom(3).hex()}"
        self._open(name, agent, "start", "--agent", agent, "--name", name, *self._config["options"])
        return {"phase": "opened", "pane": name}

    def reconnect(self):
        """Always in a new split: what is typed into the focused pane might reach an agent."""
        panes = [each for each in self._candidates() if not each["attached"]]
        present = [each for each in panes if each["status"] != "missing"]
        if panes and not present:
            raise FailureError("missing", f"The sandbox of {panes[0]['name']} is gone. Replace it.")
        for pane in present:
            self._open(pane["name"], pane["agent"], "attach", pane["name"])
        names = [pane["name"] for pane in present]
        return {"phase": "opened", "panes": names} if names else {"result": "already-attached"}

    def stop(self):
        name = self._target()["name"]
        self._pinfold("stop", name)
        notify(f"Stopped {name}", "Its files are kept.")
        return {"result": "stopped", "pane": name}

    def info(self):
        pane = self._target()
        notify(pane["name"], f"{pane['agent']}: {pane['status']}, from {pane['root']}")
        return {"result": pane["status"], "pane": pane["name"], "agent": pane["agent"]}

    def apply(self):
        return self._ask("apply")

    def replace(self):
        return self._ask("replace")

    def delete(self):
        return self._ask("delete")

    def _pinfold(self, *arguments):
        return output_of([self._config["pinfold"], "pane", *arguments], "pinfold")

    def _panes(self):
        return json.loads(self._pinfold("ls", "--json"))

    def _candidates(self):
        """The focused pane's own, or else those of its repository."""
        panes, bound = self._panes(), self._bindings.get(self._focused)
        if own := [each for each in panes if each["name"] == bound]:
            return own
        here = Path(self._cwd or "/").resolve()
        if nearby := [each for each in panes if each["root"] and here.is_relative_to(each["root"])]:
            return nearby
        raise FailureError("no_pane", "No agent was started here. Use the start action.")

    def _target(self):
        first, *others = panes = self._candidates()
        if others:
            names = ", ".join(each["name"] for each in panes)
            raise FailureError("ambiguous", f"Focus the pane of one of {names}.")
        return first

    def _open(self, name, agent, *arguments):
        if not (self._focused and self._cwd):
            raise FailureError("no_context", "Focus a pane in your repository first.")
        variables = [f"{each}={os.environ[each]}" for each in _CARRIED if each in os.environ]
        command = ["env", f"HERDR_AGENT={agent}", *variables, self._config["pinfold"], "pane"]
        line = shlex.join([*command, *arguments])
        if not line.isprintable():  # It is typed, and no quoting stops a line editor's keys.
            raise FailureError("config", "A setting has a control character.")
        place = ["--direction", "right", "--ratio", "0.5", "--cwd", self._cwd, "--focus"]
        answer = json.loads(herdr("pane", "split", self._focused, *place))
        pane_id = answer["result"]["pane"]["pane_id"]
        self._bindings.bind(pane_id, name)
        herdr("pane", "rename", pane_id, name)
        herdr("pane", "run", pane_id, line)

    def _ask(self, action):
        name = self._target()["name"]
        popup = ["--plugin", os.environ["HERDR_PLUGIN_ID"], "--entrypoint", "dialog", "--focus"]
        subject = [
            "--env",
            f"PINFOLD_DIALOG_ACTION={action}",
            "--env",
            f"PINFOLD_DIALOG_PANE={name}",
        ]
        herdr("plugin", "pane", "open", *popup, *subject)
        return {"phase": "asking", "pane": name}
