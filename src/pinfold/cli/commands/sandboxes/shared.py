"""Finds a sandbox by name, and waits for its drives, for the commands in this folder."""

import time
from collections.abc import Callable
from typing import TypeVar

from pinfold.cli.connect import connect
from pinfold.cli.output.display import notify
from pinfold.cli.output.hints import mention_ending
from pinfold.model.errors import ConflictError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.session import DriveWait

T = TypeVar("T")


def get_sandbox(name: str) -> Sandbox:
    return Sandbox.get(name, client=connect())


def open_sandbox(name: str, user: str | None = None) -> Sandbox:
    """Find a sandbox that the command may resume, and say if it had stopped unexpectedly."""
    sandbox = mention_ending(get_sandbox(name))
    return sandbox if user is None else sandbox.as_user(user)


def when_drives_are_free(wait: str | None, attempt: Callable[[], T]) -> T:
    """Retry `attempt` for up to `wait` while another sandbox holds a drive, and name the holder.

    It sleeps outside `attempt`, so that a signal ends the wait even if `attempt` defers signals.
    """
    turn, announced = DriveWait(wait or 0), None
    while True:
        try:
            return attempt()
        except ConflictError as error:
            if wait is None and error.code == "drive_attached":
                hint = f"{error.message} To wait, add --wait 5m."
                raise ConflictError(hint, code=error.code, details=error.details) from None
            pause = turn.pause_or_raise(error)
            drive, holder = error.details.get("drive"), error.details.get("holder")
        if announced != (drive, holder):
            announced = drive, holder
            notify(f"Waiting for the drive {drive}, which the sandbox {holder} holds.")
        time.sleep(pause)
