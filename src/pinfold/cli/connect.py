"""The server that commands talk to."""

import os

from pinfold.model.home import current_home, find_server
from pinfold.sdk.client import Client


def connect() -> Client:
    """The server of PINFOLD_URL, or else the local one, which is started if need be."""
    if not os.environ.get("PINFOLD_URL") and find_server(current_home()) is None:
        from pinfold.cli.operator.background import ensure_local_server

        ensure_local_server()
    return Client()
