"""This module verifies OIDC tokens that others issue, such as a CI service to its jobs."""

from typing import Any

import jwt

from pinfold.control.auth.oidc_keys import Issuer
from pinfold.control.concurrency import Background
from pinfold.control.settings import Settings
from pinfold.control.settings.oidc_rules import meets, project_for
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.errors import AuthenticationError
from pinfold.model.tokens import Caller
from pinfold.model.units import SECOND_MS

_ALGORITHMS = (*(f"{kind}S{bits}" for kind in "RPE" for bits in (256, 384, 512)), "EdDSA")
"""The accepted algorithms. None is symmetric, or the issuer's public key could be used to sign."""
_CLOCK_SKEW_S = 60
_MAX_SUBJECT_CHARACTERS = 512


class OidcVerifier:
    """Checks OIDC tokens against their issuers' keys and the rules in config.toml."""

    def __init__(
        self, settings: Settings, host_network: HostNetwork, background: Background
    ) -> None:
        self._rules = settings.oidc
        self._issuers = {
            rule.issuer: Issuer(rule.issuer, host_network, background) for rule in self._rules
        }

    async def verify(self, text: str) -> Caller | None:
        """Return a token's caller, or None if it does not claim to come from a listed issuer."""
        try:
            unverified = jwt.decode_complete(text, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            return None
        url = unverified["payload"].get("iss")
        if not isinstance(url, str) or url not in self._issuers:
            return None
        return self._admit(url, await self._claims(url, text, unverified["header"]))

    async def _claims(self, url: str, text: str, header: dict[str, Any]) -> dict[str, Any]:
        if (algorithm := header.get("alg")) not in _ALGORITHMS:
            raise _refused("its algorithm is not an asymmetric one")
        audiences = [rule.audience for rule in self._rules if rule.issuer == url]
        for key in await self._issuers[url].keys(header.get("kid"), algorithm):
            try:
                return jwt.decode(
                    text,
                    key,
                    [algorithm],
                    audience=audiences,
                    leeway=_CLOCK_SKEW_S,
                    options={"require": ["exp", "sub", "aud"]},
                )
            except jwt.InvalidSignatureError:
                continue
            except (jwt.PyJWTError, TypeError, OverflowError) as error:
                raise _refused(str(error).lower()) from None
        raise _refused("no current key of its issuer signed it")

    def _admit(self, url: str, claims: dict[str, Any]) -> Caller:
        """Make a caller of verified claims, by the first rule that they meet."""
        for rule in self._rules:
            applies = rule.issuer == url and meets(claims, {"aud": (rule.audience,)})
            project = applies and meets(claims, rule.claims) and project_for(claims, rule.project)
            if project:
                return Caller(
                    project=project,
                    subject=f"oidc:{ascii(claims['sub'])[1:-1]}"[:_MAX_SUBJECT_CHARACTERS],
                    expires_at=int(claims["exp"]) * SECOND_MS,
                    read_only=rule.read_only,
                    exchange_ms=rule.exchange_for or 0,
                )
        raise _refused("its claims meet no [[oidc]] rule in the server's config.toml")


def _refused(why: str) -> AuthenticationError:
    return AuthenticationError(f"The OIDC token is refused: {why}.")
