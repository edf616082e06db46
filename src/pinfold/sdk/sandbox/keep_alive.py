"""Keeps a sandbox's session from timing out: once for a while, or for as long as a task runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.protocol.keep_alive import extend_by
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.backends.blocking import finish

_SLACK_SECONDS = 1
"""The shortest extension that the server accepts."""
_AHEAD, _LOOK_SECONDS = timedelta(minutes=5), 30


def keep_running(sandbox: Sandbox, duration: timedelta) -> None:
    """Resume the sandbox if need be, and extend it to run for `duration`, if the server allows."""
    if deadline := sandbox.resume().expires_at:
        missing = (datetime.now(UTC) + duration - deadline).total_seconds()
        finish(extend_by(sandbox._inner.extend_timeout, missing, slack=_SLACK_SECONDS))


@contextmanager
def kept_running(sandbox: Sandbox) -> Iterator[None]:
    """Keep the sandbox running however long the block takes, but not long after a killed caller."""
    done = threading.Event()

    def extend() -> None:
        while not done.wait(_LOOK_SECONDS):
            with suppress(PinfoldError):  # The block's own calls report what is wrong.
                keep_running(sandbox, _AHEAD)

    keep_running(sandbox, _AHEAD)
    (thread := threading.Thread(target=extend, name="pinfold", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


async def keep_alive(sandbox: AsyncSandbox, on_error: Callable[[object], object]) -> None:
    """Hold the deadline one `timeout` ahead, until this is cancelled or the sandbox is deleted.

    So the sandbox outlives a killed process by no more than its timeout. If an extension fails,
    `on_error` is called with the reason, and the loop continues.
    """
    info, now = sandbox.info, datetime.now(UTC)
    length = info.timeout.total_seconds()
    # Only this first estimate compares our clock with the server's.
    left = min(max(((info.expires_at or now) - now).total_seconds(), 0), length)
    deadline = time.monotonic() + left
    exhausted = None
    while True:
        missing = time.monotonic() + length - deadline
        try:
            if missing > _SLACK_SECONDS:
                info = await sandbox.refresh()
                # An extension would wake a sandbox that someone has stopped.
                can_extend = info.status == "running" and info.session_id != exhausted
                if can_extend and not await extend_by(
                    sandbox.extend_timeout, missing, slack=_SLACK_SECONDS
                ):
                    exhausted = info.session_id
                    on_error("it has reached the longest session that the server allows")
                if info.status != "snapshotting":
                    deadline += missing
        except NotFoundError:
            return
        except PinfoldError as error:
            on_error(error)
        await sandbox._link.api.backend.sleep(length / 4)
