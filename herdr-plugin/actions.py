"""Carries out the actions. They have no terminal, so a question is asked in a pane or a popup."""

import contextlib
import json
import os
import shlex
from pathlib import Path
from typing import Any

from notices import notify
from programs import FailureError, herdr, open_popup, output_of
from settings import load_config

Fields = dict[str, Any]

# The shell of a new pane has not the plugin's environment. A token is never typed into it.
_CARRIED = ("PINFOLD_HOME", "PINFOLD_URL", "PINFOLD_CONTEXT", "PINFOLD_PANES_HOME")
_LABEL = "pinfold:{}"
"""A Herdr pane's label says whose it is. Its id would not do: that changes when the pane moves, and
is given to others in another session, or after a tab has closed."""


class Actions:
    """Each public method is an action, and returns the fields of its result line."""

    def __init__(self) -> None:
        context = json.loads(os.environ.get("HERDR_PLUGIN_CONTEXT_JSON") or "{}")
        self._focused = context.get("focused_pane_id")
        self._cwd = context.get("focused_pane_cwd") or context.get("workspace_cwd")
        self._config = load_config()

    def setup(self) -> Fields:
        notify("Pinfold is ready", f"Panes on the server: {len(self._panes())}")
        return {"result": "ready"}

    def start(self) -> Fields:
        agent = self._config["agent"]
        name = f"{agent}-{os.urandom(3).hex()}"
        self._open(name, agent, "start", "--agent", agent, "--name", name, *self._config["options"])
        return {"phase": "opened", "pane": name}

    def reconnect(self) -> Fields:
        """Open new splits, since what is typed into the focused pane might reach an agent."""
        panes = [each for each in self._candidates() if not each["attached"]]
        present = [each for each in panes if each["status"] != "missing"]
        if panes and not present:
            raise FailureError("missing", f"The sandbox of {panes[0]['name']} is gone. Replace it.")
        for pane in present:
            self._open(pane["name"], pane["agent"], "attach", pane["name"])
        if present:
            return {"phase": "opened", "panes": [pane["name"] for pane in present]}
        notify("Nothing to reconnect", "Each agent here is open already.")
        return {"result": "already-attached"}

    def stop(self) -> Fields:
        name = self._target()["name"]
        self._pinfold("stop", name)
        notify(f"Stopped {name}", "Its files are kept.")
        return {"result": "stopped", "pane": name}

    def info(self) -> Fields:
        pane = self._target()
        notify(pane["name"], f"{pane['agent']}: {pane['status']}, from {pane['root']}")
        return {"result": pane["status"], "pane": pane["name"], "agent": pane["agent"]}

    def apply(self) -> Fields:
        return self._ask("apply")

    def replace(self) -> Fields:
        return self._ask("replace")

    def delete(self) -> Fields:
        return self._ask("delete")

    def _pinfold(self, *arguments: str) -> str:
        return output_of([self._config["pinfold"], "pane", *arguments], "pinfold")

    def _panes(self) -> list[Fields]:
        return list(json.loads(self._pinfold("ls", "--json")))

    def _focused_label(self) -> object:
        with contextlib.suppress(FailureError):  # It may have closed since.
            answer = json.loads(herdr("pane", "get", self._focused))
            return answer["result"]["pane"].get("label")
        return None

    def _candidates(self) -> list[Fields]:
        """Return the focused pane's own agent, or else those of its repository."""
        panes, label = self._panes(), self._focused and self._focused_label()
        own = [each for each in panes if _LABEL.format(each["name"]) == label]
        here = Path(self._cwd or "/").resolve()
        nearby = [each for each in panes if each["root"] and here.is_relative_to(each["root"])]
        # The label outlasts a detach, after which the shell may have gone to another repository.
        if own and (own[0] in nearby or not nearby):
            return own
        if nearby:
            return nearby
        raise FailureError("no_pane", "No agent was started here. Use the start action.")

    def _target(self) -> Fields:
        first, *others = panes = self._candidates()
        if others:
            names = ", ".join(each["name"] for each in panes)
            raise FailureError("ambiguous", f"Focus the pane of one of {names}.")
        return first

    def _open(self, name: str, agent: str, *arguments: str) -> None:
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
        herdr("pane", "rename", pane_id, _LABEL.format(name))
        herdr("pane", "run", pane_id, line)

    def _ask(self, action: str) -> Fields:
        name = self._target()["name"]
        open_popup("dialog", PINFOLD_DIALOG_ACTION=action, PINFOLD_DIALOG_PANE=name)
        return {"phase": "asking", "pane": name}
