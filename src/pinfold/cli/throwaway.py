"""A sandbox that lasts as long as this process needs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pinfold.cli.display import complain
from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.transport.api import CONNECTION_LOST, NO_ANSWER
from pinfold.sdk.transport.client import Client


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
    try:
        yield sandbox
    finally:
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
