"""An OIDC issuer's public keys are found by discovery, cached, and fetched again as they rotate."""

import asyncio
import contextlib
import json
import logging
import time
from collections import deque
from typing import Any
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import httpx
import jwt

from pinfold.control.concurrency import Background
from pinfold.control.settings.oidc_rules import on_loopback
from pinfold.host.network.broker import verifying_context
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.errors import UnavailableError
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

FRESH_S = 300
USABLE_S = 3600
"""How long cached keys are used while the issuer is unreachable, and may have revoked one."""
FETCHES_PER_MINUTE = 6
"""The limit on fetches of keys, since anyone can send a token that names an unknown key."""
_TIMEOUT_S = 10
_MAX_BYTES = MIB
_ASYMMETRIC = ("RSA", "EC", "OKP")


class Issuer:
    """Caches the public keys of one issuer."""

    def __init__(self, url: str, host_network: HostNetwork, background: Background) -> None:
        self._url = url
        self._host_network = host_network
        self._background = background
        self._keys: list[dict[str, Any]] = []
        self._fetched_at = -float("inf")
        self._attempts = deque([-float("inf")], maxlen=FETCHES_PER_MINUTE)
        self._fetching: asyncio.Task[None] | None = None

    async def keys(self, key_id: object, algorithm: str) -> list[jwt.PyJWK]:
        """Return the keys that may have signed a token with this header."""
        known = self._age() < USABLE_S and self._matching(key_id, algorithm)
        if not known or self._age() > FRESH_S:
            self._refresh()
        if known:
            return known
        if self._fetching:
            await asyncio.wait([self._fetching])
        if self._age() >= USABLE_S:
            raise UnavailableError(
                f"The keys of {self._url} cannot be fetched. `pinfold server logs` says why."
            )
        return self._matching(key_id, algorithm)

    def _age(self) -> float:
        return time.monotonic() - self._fetched_at

    def _matching(self, key_id: object, algorithm: str) -> list[jwt.PyJWK]:
        found = []
        for key in self._keys:
            if key_id in (None, key.get("kid")) and key.get("alg", algorithm) == algorithm:
                with contextlib.suppress(jwt.PyJWTError, ValueError, TypeError):
                    found.append(jwt.PyJWK(key, algorithm))
        return found

    def _refresh(self) -> None:
        now = time.monotonic()
        spent = len(self._attempts) == FETCHES_PER_MINUTE and now - self._attempts[0] < 60
        if not spent and (self._fetching is None or self._fetching.done()):
            self._attempts.append(now)
            self._fetching = self._background.start(self._fetch())

    async def _fetch(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                self._keys, self._fetched_at = await self._discover(), time.monotonic()
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, RecursionError) as error:
            log.error("the keys of %s could not be fetched: %r", self._url, error)

    async def _discover(self) -> list[dict[str, Any]]:
        found = await self._get(f"{self._url.rstrip('/')}/.well-known/openid-configuration")
        if found.get("issuer") != self._url:
            raise ValueError(f"it calls itself {found.get('issuer')!r}")
        url = str(found.get("jwks_uri"))
        if not (url.startswith("https://") or (on_loopback(self._url) and on_loopback(url))):
            raise ValueError("its jwks_uri is not an https URL")
        if not isinstance(keys := (await self._get(url)).get("keys"), list):
            raise ValueError("its jwks_uri has no list of keys")
        return [
            key
            for key in keys
            if isinstance(key, dict)
            and key.get("kty") in _ASYMMETRIC
            and key.get("use", "sig") == "sig"
            and "d" not in key  # With its private half published, anyone can sign.
        ]

    async def _get(self, url: str) -> dict[str, Any]:
        body = bytearray()
        async with (
            await asyncio.to_thread(self._client, httpx.URL(url)) as client,
            client.stream("GET", url, headers={"Accept-Encoding": "identity"}) as response,
        ):
            response.raise_for_status()
            async for chunk in response.aiter_raw():
                body += chunk
                if len(body) > _MAX_BYTES:
                    raise ValueError(f"{url} is over 1 MiB")
        if not isinstance(document := json.loads(body), dict):
            raise ValueError(f"{url} is not a JSON object")
        return document

    def _client(self, url: httpx.URL) -> httpx.AsyncClient:
        """Make a client with the proxy and CAs that `pinfold setup` found. This blocks."""
        found = self._host_network
        trust = verifying_context("".join(found.extra_cas), http2=False)
        exempt = proxy_bypass_environment(url.host, {"no": ",".join(found.no_proxy)})
        proxy = None if exempt or on_loopback(str(url)) else found.proxy
        return httpx.AsyncClient(verify=trust, proxy=proxy, trust_env=False, timeout=None)
