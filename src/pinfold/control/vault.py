"""Encrypts the secrets that the catalog holds, with a key that lies outside it."""

import base64
import hmac
import secrets
from collections.abc import Callable
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pinfold.host.linux.files import locked, write_durably
from pinfold.model.errors import UnavailableError

_PREFIX = "v1."
_KEY_BYTES = 32
_NONCE_BYTES = 12


def load_key(home: Path, name: str, make: Callable[[], bytes] | None = None) -> bytes:
    """A file of the home's `keys`, made on first use. By default it is a random symmetric key."""
    keys = home / "keys"
    keys.mkdir(mode=0o700, exist_ok=True)
    with locked(keys):
        if not (keys / name).exists():
            write_durably(keys / name, make() if make else secrets.token_bytes(_KEY_BYTES))
    if len(key := (keys / name).read_bytes()) < _KEY_BYTES:
        raise UnavailableError(f"{keys / name} is damaged. Restore it from a backup.")
    return key


class Vault:
    def __init__(self, home: Path) -> None:
        self._key = load_key(home, "secrets.key")
        self._cipher = AESGCM(self.derive("sealing"))

    def derive(self, *purpose: object) -> bytes:
        """32 bytes that only this home can compute, and that differ with each `purpose`."""
        return hmac.digest(self._key, "\0".join(map(str, purpose)).encode(), "sha256")

    def seal(self, secret: str) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sealed = nonce + self._cipher.encrypt(nonce, secret.encode(), None)
        return _PREFIX + base64.b64encode(sealed).decode()

    def open(self, sealed: str) -> str:
        raw = base64.b64decode(sealed.removeprefix(_PREFIX))
        try:
            return self._cipher.decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], None).decode()
        except InvalidTag:
            raise UnavailableError(
                "A stored secret cannot be decrypted: keys/secrets.key is not the one that it was "
                "stored with. Restore that file."
            ) from None
