"""What Herdr runs. It needs only Python 3.9, since `pinfold pane` does the work."""

import json
import os
import sys

import actions
import dialog
from programs import FailureError, print_result
from settings import Bindings


def act(name):
    try:
        outcome = getattr(actions.Actions(), name)()
    except FailureError as failure:
        print_result(name, ok=False, errorKind=failure.kind, message=str(failure))
        actions.notify(f"Pinfold: {name} failed", str(failure))
        return 1
    except Exception as error:
        print_result(name, ok=False, errorKind="unexpected", message=repr(error))
        raise
    print_result(name, ok=True, **outcome)
    return 0


def follow_event():
    """A pane that closes takes only its binding with it: the sandbox stays in the list."""
    data = json.loads(os.environ["HERDR_PLUGIN_EVENT_JSON"])["data"]
    pane_id = data.get("pane", data).get("pane_id")
    if os.environ["HERDR_PLUGIN_EVENT"] == "pane.closed":
        Bindings().drop(pane_id)
    else:
        Bindings().move(data["previous_pane_id"], pane_id)


if __name__ == "__main__":
    if sys.argv[1] == "action":
        sys.exit(act(sys.argv[2]))
    sys.exit(dialog.run() if sys.argv[1] == "dialog" else follow_event())
