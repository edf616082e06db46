"""The vault encrypts what the catalog must not hold in clear, with a key that lies outside it."""

import base64
import hmac
import logging
import secrets
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pinfold.model.errors import UnavailableError
from pinfold.model.io.durable import locked, write_durably

log = logging.getLogger(__name__)

_PREFIX = "v1."
_KEY_BYTES = 32
_NONCE_BYTES = 12


class WrongKeyError(UnavailableError):
    """This error means that none of the home's keys can decrypt a stored secret."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} cannot be decrypted, since the server's keys/secrets.key was lost or "
            "replaced. Its operator can put the earlier key beside it, as keys/secrets.old.key, "
            "and restart the server. No files are lost: without that key, replace each sandbox "
            "that needs it with a new one from its snapshot."
        )


def load_key(home: Path, name: str, make: Callable[[], bytes] | None = None) -> bytes:
    """Read a file of the home's `keys`, making it on first use: by default, a random key."""
    keys = home / "keys"
    keys.mkdir(mode=0o700, exist_ok=True)
    with locked(keys):
        if not (keys / name).exists():
            write_durably(keys / name, make() if make else secrets.token_bytes(_KEY_BYTES))
    if len(key := (keys / name).read_bytes()) < _KEY_BYTES:
        raise UnavailableError(
            f"{keys / name} is damaged. Restore it from a backup, or move it away to go on "
            "without what it protects."
        )
    return key


class Vault:
    """The vault encrypts with `secrets.key`, and also decrypts with each `secrets.NAME.key`.

    A lost key is replaced with a new one, so that the server can run. If the lost key turns up,
    secrets stored under either key must be readable.
    """

    def __init__(self, home: Path) -> None:
        self._key = load_key(home, "secrets.key")
        earlier = [load_key(home, path.name) for path in home.glob("keys/secrets.*.key")]
        self._ciphers = [AESGCM(_derive(key, "sealing")) for key in (self._key, *earlier)]
        self._has_warned = False

    def derive(self, *purpose: object) -> bytes:
        """Return 32 bytes that only this home can compute, and that differ with each `purpose`."""
        return _derive(self._key, *purpose)

    def seal(self, secret: str) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sealed = nonce + self._ciphers[0].encrypt(nonce, secret.encode(), None)
        return _PREFIX + base64.b64encode(sealed).decode()

    def open(self, sealed: str) -> str:
        raw = base64.b64decode(sealed.removeprefix(_PREFIX))
        for cipher in self._ciphers:
            try:
                return cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], None).decode()
            except InvalidTag:
                continue
        error = WrongKeyError("A stored secret")
        if not self._has_warned:
            log.error("%s", error.message)
            self._has_warned = True
        raise error


def _derive(key: bytes, *purpose: object) -> bytes:
    return hmac.digest(key, "\0".join(map(str, purpose)).encode(), "sha256")
