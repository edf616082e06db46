"""Waiting for a server that is full."""

from collections.abc import Callable

from pinfold.cli.display import complain
from pinfold.model.errors import CapacityError
from pinfold.sdk.transport.client import Client

_LASTING = ("at_capacity", "quota_exceeded")


def mention_waits(client: Client, *, unless: Callable[[], bool] = lambda: False) -> None:
    """Say once why nothing is happening. `unless` ends the wait, with the server's error."""
    mentioned = set()

    def on_busy(error: CapacityError) -> None:
        if unless():
            raise error
        if error.code in _LASTING and error.code not in mentioned:
            mentioned.add(error.code)
            complain(f"Waiting for room. {error.message}")

    client._on_busy = on_busy
