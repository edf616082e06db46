"""The popup, which has a terminal."""

import json
import os
import select
import subprocess
import sys

from programs import print_result
from settings import load_config

PATIENCE_SECONDS = 60


def run():
    action, name = os.environ["PINFOLD_DIALOG_ACTION"], os.environ["PINFOLD_DIALOG_PANE"]
    pane = [load_config()["pinfold"], "pane"]
    result = _apply(pane, name) if action == "apply" else _destroy(pane, action, name)
    ok = result not in ("failed", "cancelled", "conflict")
    print_result(action, ok=ok, result=result, pane=name, **({} if ok else {"errorKind": result}))
    _answer("Press Enter to close.")
    return int(not ok)


def _apply(pane, name):
    done = subprocess.run([*pane, "apply", "--json", name], stdout=subprocess.PIPE)
    if not done.stdout:
        return "failed"
    outcome = json.loads(done.stdout)
    for kind in ("conflicts", "skipped"):
        for note in outcome[kind]:
            print(f"{kind}: {note['path']!a}: {note['reason']!a}")
    return outcome["result"]


def _destroy(pane, action, name):
    print(f"This deletes the sandbox of {name}. Its unapplied changes:", flush=True)
    subprocess.run([*pane, "diff", "--stat", name], stdin=subprocess.DEVNULL)
    if _answer(f"Type DELETE within {PATIENCE_SECONDS} seconds to go on:") != "DELETE":
        return "cancelled"
    if action == "delete":
        return "failed" if subprocess.call([*pane, "rm", "--force", name]) else "deleted"
    if subprocess.call([*pane, "replace", "--force", "--detach", name]):
        return "failed"
    print("The reconnect action opens the new one.")
    return "replaced"


def _answer(question):
    print(question, end=" ", flush=True)
    ready, _, _ = select.select([sys.stdin], [], [], PATIENCE_SECONDS)
    return sys.stdin.readline().strip() if ready else None
