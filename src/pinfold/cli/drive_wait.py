"""`--wait`: trying again while a drive is held, and saying by whom."""

import time
from collections.abc import Callable
from typing import TypeVar

from pinfold.cli.display import complain
from pinfold.model.errors import ConflictError
from pinfold.sdk.storage.drive_wait import DriveWait

T = TypeVar("T")


def when_drives_are_free(wait: str | None, attempt: Callable[[], T]) -> T:
    """Sleeps outside `attempt`, so that a signal ends the wait even if that defers signals."""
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
            complain(f"Waiting for the drive {drive}, which the sandbox {holder} holds.")
        time.sleep(pause)
