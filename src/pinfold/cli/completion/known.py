"""The names that the server knows, for a parameter's `autocompletion`."""

import re
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

from pinfold.model.errors import PinfoldError
from pinfold.sdk.transport.client import Client

_PATIENCE_SECONDS = 2.0
_MOST = 1000
_PLAIN = re.compile(r"[\w.:/@+-]+", re.ASCII)
"""These land on a command line, unquoted."""


def sandboxes(incomplete: str) -> list[str]:
    from pinfold.sdk.sandbox.sync import Sandbox

    return _ask(
        lambda client: (each.name for each in Sandbox.list(prefix=incomplete, client=client))
    )


def drives(incomplete: str) -> list[str]:
    from pinfold.sdk.storage.drives import Drive

    return _ask(lambda client: (each.name for each in Drive.list(prefix=incomplete, client=client)))


def images() -> list[str]:
    from pinfold.sdk.storage.images import Images

    return _ask(lambda client: (each.name for each in Images.list(client=client)))


def sandbox_paths(incomplete: str) -> list[str]:
    """The start of NAME:PATH."""
    return [f"{name}:" for name in sandboxes(incomplete)]


def mounts(incomplete: str) -> list[str]:
    """The start of DRIVE:/PATH."""
    return [f"{name}:" for name in drives(incomplete)]


def _ask(listing: Callable[[Client], Iterable[str]]) -> list[str]:
    """What comes in a moment. No server is started, and no failure is told: someone is typing."""
    found: list[str] = []

    def collect() -> None:
        with suppress(PinfoldError):
            found.extend(filter(_PLAIN.fullmatch, islice(listing(Client(retry_for=0)), _MOST)))

    # A thread, since no timeout of the client's covers a name lookup.
    (asking := threading.Thread(target=collect, daemon=True)).start()
    asking.join(_PATIENCE_SECONDS)
    return found[:]
