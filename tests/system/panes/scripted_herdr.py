"""Stands in for the `herdr` command, with its default settings. A session is a JSON file."""

import json
import os
import sys
from pathlib import Path


def answer(session, arguments):
    panes = session["panes"]
    match arguments:
        case ["notification", "show", *_]:
            reason = "shown" if session["toasts"] else "disabled"
            return {"type": "notification_show", "shown": session["toasts"], "reason": reason}
        case ["plugin", "pane", "open", *_]:
            return {"type": "ok"}
        case ["pane", _, pane_id, *_] if pane_id not in panes:
            sys.exit(json.dumps({"error": {"code": "pane_not_found", "message": pane_id}}))
        case ["pane", "split", *_]:
            pane_id = next(f"w1:p{n}" for n in range(1, 99) if f"w1:p{n}" not in panes)
            panes[pane_id] = {}
        case ["pane", "rename", pane_id, label]:
            panes[pane_id]["label"] = label
        case ["pane", "get", pane_id]:
            pass
        case ["pane", "run", _, _]:
            return None
        case _:
            sys.exit(f"usage: herdr has no {arguments}")
    return {"type": "pane_info", "pane": {"pane_id": pane_id, **panes[pane_id]}}


if __name__ == "__main__":
    path = Path(os.environ["HERDR_SOCKET_PATH"])
    session = json.loads(path.read_text())
    session["calls"].append(sys.argv[1:])
    result = answer(session, sys.argv[1:])
    path.write_text(json.dumps(session))
    if result:
        print(json.dumps({"id": "cli", "result": result}))
