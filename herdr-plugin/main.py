"""Herdr runs this. It needs only Python 3.9, since `pinfold pane` does the work."""

import sys

import actions
import dialog
import notices
from programs import FailureError, print_result


def act(name: str) -> int:
    try:
        outcome = getattr(actions.Actions(), name)()
    except FailureError as failure:
        print_result(name, ok=False, errorKind=failure.kind, message=str(failure))
        notices.notify(f"Pinfold: {name} failed", str(failure))
        return 1
    except Exception as error:
        print_result(name, ok=False, errorKind="unexpected", message=repr(error))
        notices.notify(f"Pinfold: {name} failed", repr(error))
        raise
    print_result(name, ok=True, **outcome)
    return 0


if __name__ == "__main__":
    if sys.argv[1] == "action":
        sys.exit(act(sys.argv[2]))
    sys.exit(dialog.run() if sys.argv[1] == "dialog" else notices.show())
