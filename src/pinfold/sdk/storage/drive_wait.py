"""Waiting for a drive that another sandbox holds."""

import os
import time

from pinfold.model.errors import ConflictError
from pinfold.model.units import SECOND_MS, format_duration
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.values import Duration, Json, seconds

_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0


class DriveWait:
    """Paces the attempts to boot a session. A refused one has changed nothing."""

    def __init__(self, wait: Duration) -> None:
        self._seconds = seconds(wait, "wait")
        self._deadline = time.monotonic() + self._seconds
        self._pause = _FIRST_PAUSE_SECONDS

    def pause_or_raise(self, error: ConflictError) -> float:
        """The seconds to sleep before the next attempt. The last one falls on the deadline."""
        if error.code != "drive_attached" or not self._seconds:
            raise error
        if (left := self._deadline - time.monotonic()) <= 0:
            waited = format_duration(round(self._seconds * SECOND_MS))
            raise ConflictError(
                f"Gave up after {waited}. {error.message}", code=error.code, details=error.details
            ) from None
        # Waiters that began together must not keep asking together, even if they seeded `random`.
        pause = self._pause * (0.5 + os.urandom(1)[0] / 512)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        return min(pause, left)


async def boot(api: Api, call: Call, wait: Duration) -> Json:
    """Send a call that starts a session, again and again while one of its drives is held."""
    turn = DriveWait(wait)
    while True:
        try:
            return await api.json(call)
        except ConflictError as error:
            pause = turn.pause_or_raise(error)
        await api.backend.sleep(pause)
