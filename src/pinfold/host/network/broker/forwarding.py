"""The token that tells the proxy of a `forwardURL` rule which sandbox is calling."""

import hashlib
import json
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.utils import base64url_encode, to_base64url_uint

from pinfold.host.network.broker.authority import private_pem
from pinfold.host.network.broker.messages import BrokerError

_TOKEN_LIFE = 600
_TOKEN_REUSE = 60


def new_signing_key() -> str:
    return private_pem(rsa.generate_private_key(public_exponent=65537, key_size=2048))


def public_jwks(pem: str) -> dict[str, Any]:
    """The key set with which a proxy verifies tokens."""
    numbers = _load(pem).public_key().public_numbers()
    key = {
        "e": to_base64url_uint(numbers.e).decode(),
        "kty": "RSA",
        "n": to_base64url_uint(numbers.n).decode(),
    }
    thumbprint = hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).digest()
    kid = base64url_encode(thumbprint).decode()
    return {"keys": [{**key, "kid": kid, "alg": "RS256", "use": "sig"}]}


class Signer:
    def __init__(self, identity: Mapping[str, str], key_pem: str | None) -> None:
        self._identity = dict(identity)
        self._key_pem = key_pem
        self._issued_at = 0
        self._tokens: dict[str, bytes] = {}

    def token(self, audience: str) -> bytes:
        """Reused for a while, or a flood of requests would be a flood of RSA signatures."""
        if self._key_pem is None:
            raise BrokerError(502, "a forwardURL rule applies, but the gateway has no signing key")
        now = int(time.time())
        if not 0 <= now - self._issued_at < _TOKEN_REUSE:
            self._issued_at, self._tokens = now, {}
        if audience not in self._tokens:
            claims = {**self._identity, "aud": audience, "iat": now, "exp": now + _TOKEN_LIFE}
            header = {"kid": public_jwks(self._key_pem)["keys"][0]["kid"]}
            self._tokens[audience] = jwt.encode(
                claims, _load(self._key_pem), "RS256", header
            ).encode()
        return self._tokens[audience]


@lru_cache(maxsize=4)
def _load(pem: str) -> rsa.RSAPrivateKey:
    # The key is our own, and testing its primes would stall the event loop.
    key = serialization.load_pem_private_key(
        pem.encode(), None, unsafe_skip_rsa_key_validation=True
    )
    if not isinstance(key, rsa.RSAPrivateKey):
        raise TypeError("The signing key must be one that new_signing_key made.")
    return key
