"""Connects a command to its server."""

from collections.abc import Callable

from pinfold.cli.output.display import notify
from pinfold.model.errors import CapacityError
from pinfold.model.home import current_home, find_server
from pinfold.sdk.transport.client import Client


def connect(context: str | None = None) -> Client:
    """Return a client for the current server or a context's, and start the local one if need be."""
    client = Client(context=context)
    mention_waits(client)
    if client._origin is None and find_server(current_home()) is None:
        from pinfold.cli.operator.background import ensure_local_server

        ensure_local_server()
    return client


_LASTING = ("at_capacity", "quota_exceeded")
"""The refusals that may last long enough to be worth a notice."""


def mention_waits(client: Client, *, unless: Callable[[], bool] = lambda: False) -> None:
    """Have the client say once that it is waiting because the server is full.

    Once `unless` returns true, the wait ends with the server's error.
    """
    mentioned = set()

    def on_busy(error: CapacityError) -> None:
        if unless():
            raise error
        if error.code in _LASTING and error.code not in mentioned:
            mentioned.add(error.code)
            notify(f"Waiting for room. {error.message}")

    client._on_busy = on_busy
