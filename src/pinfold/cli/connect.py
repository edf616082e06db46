"""The server that commands talk to."""

from pinfold.cli.busy import mention_waits
from pinfold.model.home import current_home, find_server
from pinfold.sdk.transport.client import Client


def connect() -> Client:
    """The server that `Client` picks. The local one is started if need be."""
    client = Client()
    mention_waits(client)
    if client._origin is None and find_server(current_home()) is None:
        from pinfold.cli.operator.background import ensure_local_server

        ensure_local_server()
    return client
