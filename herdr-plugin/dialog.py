"""This is the popup in which the user agrees to an apply, a replace or a delete."""

import json
import os
import subprocess

from programs import print_result
from prompts import PATIENCE_SECONDS, ask
from settings import load_config

_LEFT_OUT = 3


def run() -> int:
    action, name = os.environ["PINFOLD_DIALOG_ACTION"], os.environ["PINFOLD_DIALOG_PANE"]
    pane = [load_config()["pinfold"], "pane"]
    result = _apply(pane, name) if action == "apply" else _destroy(pane, action, name)
    ok = result not in ("failed", "cancelled", "conflict", "left-out")
    print_result(action, ok=ok, result=result, pane=name, **({} if ok else {"errorKind": result}))
    ask("Press Enter to close.")
    return int(not ok)


def _apply(pane: list[str], name: str) -> str:
    done = subprocess.run([*pane, "apply", "--json", name], stdout=subprocess.PIPE)
    if not done.stdout:
        return "failed"
    outcome = json.loads(done.stdout)
    for kind in ("conflicts", "skipped"):
        for note in outcome[kind]:
            print(f"{kind}: {note['path']!a}: {note['reason']!a}")
    return "left-out" if done.returncode == _LEFT_OUT else str(outcome["result"])


def _destroy(pane: list[str], action: str, name: str) -> str:
    print(f"This deletes the sandbox of {name}. Its unapplied changes:", flush=True)
    subprocess.run([*pane, "diff", "--stat", name], stdin=subprocess.DEVNULL)
    if ask(f"Type DELETE within {PATIENCE_SECONDS} seconds to go on:") != "DELETE":
        return "cancelled"
    if action == "delete":
        return "failed" if subprocess.call([*pane, "rm", "--force", name]) else "deleted"
    if subprocess.call([*pane, "replace", "--force", "--detach", name]):
        return "failed"
    print("The reconnect action opens the new one.")
    return "replaced"
