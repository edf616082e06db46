"""Lists the names that the server knows, for the Tab completion of an argument or a flag."""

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
"""Matches the names that are safe to offer, since they land on a command line unquoted."""


def sandboxes(incomplete: str) -> list[str]:
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox

    return _ask(
        lambda client: (each.name for each in Sandbox.list(prefix=incomplete, client=client))
    )


def drives(incomplete: str) -> list[str]:
    from pinfold.sdk.storage.drives import Drive

    return _ask(lambda client: (each.name for each in Drive.list(prefix=incomplete, client=client)))


def images(incomplete: str) -> list[str]:
    from pinfold.sdk.storage.images import Images

    return _ask(lambda client: (each.name for each in Images.list(client=client)))


def services(sandbox: str) -> list[str]:
    from pinfold.sdk.sandbox.sync_sandbox import Sandbox

    return _ask(
        lambda client: (each.name for each in Sandbox.get(sandbox, client=client).services.list())
    )


def sandbox_paths(incomplete: str) -> list[str]:
    """Offer the `NAME:` that starts a path in a sandbox."""
    return [f"{name}:" for name in sandboxes(incomplete)]


def mounts(incomplete: str) -> list[str]:
    """Offer the `DRIVE:` that starts a `--mount`."""
    return [f"{name}:" for name in drives(incomplete)]


def _ask(listing: Callable[[Client], Iterable[str]]) -> list[str]:
    """Return the names that arrive within a moment.

    Someone is typing, so this starts no server and reports no failure.
    """
    found: list[str] = []

    def collect() -> None:
        with suppress(PinfoldError):
            found.extend(filter(_PLAIN.fullmatch, islice(listing(Client(retry_for=0)), _MOST)))

    # Use a thread, since the client's timeouts do not cover a DNS lookup.
    (asking := threading.Thread(target=collect, daemon=True)).start()
    asking.join(_PATIENCE_SECONDS)
    return found[:]
