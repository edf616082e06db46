"""A sandbox that lasts as long as this process needs it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pinfold.cli.display import complain
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.sdk.api import CONNECTION_LOST, NO_ANSWER
from pinfold.sdk.client import Client
from pinfold.sdk.sync_sandbox import Sandbox

_SHORTEST_EXTENSION_SECONDS = 1.0


@contextmanager
def throwaway(client: Client, create: Callable[[str], Sandbox]) -> Iterator[Sandbox]:
    """`create` is given a name, by which the sandbox can be found should its answer get lost."""
    name = f"run-{os.urandom(6).hex()}"
    try:
        sandbox = create(name)
    except (KeyboardInterrupt, PinfoldError) as error:
        if isinstance(error, KeyboardInterrupt) or error.code in (CONNECTION_LOST, NO_ANSWER):
            with suppress(PinfoldError):
                Sandbox.get(name, client=client).delete()
        raise
    done = threading.Event()
    try:
        threading.Thread(target=_keep_alive, args=(sandbox, done), daemon=True).start()
        yield sandbox
    finally:
        done.set()
        try:
            sandbox.delete(missing_ok=True)
        except PinfoldError as error:
            if any(not (each.read_only or each.discard) for each in sandbox.info.mounts.values()):
                # Its end is what commits them, and the caller's next step may count on that.
                raise PinfoldError(
                    f"Could not remove sandbox {name}, so its drives may not be committed yet: "
                    f"{error.message}"
                ) from error
            complain(f"Could not remove sandbox {name}: {error.message}")


def _keep_alive(sandbox: Sandbox, done: threading.Event) -> None:
    """Keep the deadline one timeout ahead: if this process is killed, the sandbox stops by then."""
    started = time.monotonic()
    lease = granted = sandbox.info.timeout.total_seconds()
    while not done.wait(lease / 4):
        shortfall = time.monotonic() - started + lease - granted
        if shortfall <= 0:
            continue
        try:
            session = sandbox.extend_timeout(max(shortfall, _SHORTEST_EXTENSION_SECONDS))
            granted = session.timeout.total_seconds()
        except InvalidRequestError:
            return  # The longest session allowed. The command's exit reason will say so.
        except PinfoldError:
            continue
