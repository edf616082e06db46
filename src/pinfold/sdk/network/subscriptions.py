"""Hands subscription logins to the server, which refreshes them and brokers them like keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import final

from pinfold.model.egress.subscriptions import ISSUERS, Login
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.records import Record, parse
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited

_SUBSCRIPTIONS = "/pinfold/v1/subscriptions"


@dataclass(frozen=True, kw_only=True)
class SubscriptionInfo(Record):
    """Describes a stored login, without its tokens."""

    name: str
    provider: str
    account: Mapping[str, str | bool]
    has_ended: bool

    def secret(self) -> Secret:
        """Return the secret that adds this login to an agent's calls."""
        secret = Secret(ISSUERS[self.provider].host, {}, [])
        secret._subscription = self.name
        return secret


async def _get(name: str, *, client: Client | None = None) -> SubscriptionInfo:
    answer = await Api.of(client).json(Call("GET", f"{_SUBSCRIPTIONS}/{name}"))
    return parse(SubscriptionInfo, answer["subscription"])


async def _save(name: str, login: Login, *, client: Client | None = None) -> None:
    body = {
        "provider": login.provider,
        "accessToken": login.access_token,
        "refreshToken": login.refresh_token,
        "expiresAt": login.expires_at,
        "scopes": login.scopes,
        "account": login.account,
    }
    await Api.of(client).json(Call("PUT", f"{_SUBSCRIPTIONS}/{name}", body=body))


async def _delete(name: str, *, client: Client | None = None) -> None:
    await Api.of(client).json(Call("DELETE", f"{_SUBSCRIPTIONS}/{name}"))


@final
class Subscriptions:
    """Gets, saves and deletes the project's subscriptions."""

    get = static(waited(_get))
    save = static(waited(_save))
    delete = static(waited(_delete))
