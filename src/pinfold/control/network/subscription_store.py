"""Stores subscription logins in the home, each in an encrypted file of its own.

They are kept out of the catalog so that no backup has them. A refresh token works once, so a
restored copy would either be spent already, or log the original out.
"""

import asyncio
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from pinfold.control.vault import Vault, WrongKeyError
from pinfold.model.egress.subscriptions import Login
from pinfold.model.io.durable import sync_directory, write_durably

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True, slots=True)
class Subscription:
    """A subscription is a project's login to a provider, which the server keeps fresh."""

    project: str
    name: str
    login: Login
    issued_at: int
    """When the server got the present tokens. It tells them from all earlier ones."""
    has_ended: bool = False
    """Whether the provider has refused the refresh token for good."""

    @property
    def key(self) -> str:
        return key_of(self.project, self.name)


_SHAPE = TypeAdapter(Subscription)


def key_of(project: str, name: str) -> str:
    return f"{project}/{name}"


class SubscriptionStore:
    """Reads and writes the files. Its caller changes each subscription from one task at a time."""

    def __init__(self, directory: Path, vault: Vault) -> None:
        self._directory = directory
        self._vault = vault

    def load(self) -> dict[str, Subscription]:
        """Return all subscriptions by key. One that cannot be read only needs a new login."""
        found = {}
        for path in sorted(self._directory.glob("[!.]*.json")):
            try:
                stored = json.loads(path.read_bytes())
                if stored["format"] > FORMAT:
                    raise ValueError
                subscription = _SHAPE.validate_json(self._vault.open(stored["sealed"]))
            except (OSError, ValueError, KeyError, TypeError, AttributeError, WrongKeyError):
                log.warning("%s cannot be read, so its user must log in again", path)
            else:
                found[subscription.key] = subscription
        return found

    async def write(self, subscription: Subscription) -> None:
        sealed = self._vault.seal(_SHAPE.dump_json(subscription).decode())
        content = json.dumps({"format": FORMAT, "sealed": sealed}).encode()
        await asyncio.to_thread(self._write, self._path(subscription.key), content)

    async def remove(self, key: str) -> None:
        self._path(key).unlink(missing_ok=True)
        await asyncio.to_thread(sync_directory, self._directory)

    def _write(self, path: Path, content: bytes) -> None:
        if not self._directory.exists():
            self._directory.mkdir(mode=0o700, exist_ok=True)
            sync_directory(self._directory.parent)
        write_durably(path, content)

    def _path(self, key: str) -> Path:
        return self._directory / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
