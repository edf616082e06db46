"""Tells the user how an action went, since Herdr shows nobody an action's output."""

import contextlib
import json
import os

from programs import FailureError, herdr, open_popup
from prompts import ask


def notify(title: str, body: str) -> None:
    """Show a toast. They are off by default, and may be rationed, so a popup stands in."""
    with contextlib.suppress(FailureError):
        answer = herdr("notification", "show", title, "--body", body, "--sound", "none")
        toast = json.loads(answer)["result"]
        if not toast["shown"] and toast.get("reason") != "no_foreground_client":
            open_popup("notice", PINFOLD_NOTICE=json.dumps([title, *body.splitlines()]))


def show() -> int:
    """Be that popup. An error may quote a sandbox, whose escapes must not reach the terminal."""
    for line in json.loads(os.environ["PINFOLD_NOTICE"]):
        print("".join(each if each.isprintable() else " " for each in line))
    ask("\nPress Enter to close.")
    return 0
