"""Manages tokens, which say what a program may do on a server, and for how long."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import final

from pinfold.sdk.records import Record, parse
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import Duration, milliseconds, present, segment

_TOKENS = "/pinfold/v1/tokens"


@dataclass(frozen=True, kw_only=True)
class TokenInfo(Record):
    """Describes a token. It covers a project, one `sandbox`, or one `user` of that sandbox."""

    id: str | None
    """The token's id, or None for an OIDC token, of which the server keeps no record."""
    name: str | None
    project: str
    sandbox: str | None
    user: str | None
    read_only: bool
    operator: bool
    expires_at: datetime


@dataclass(frozen=True, kw_only=True)
class NewToken:
    """Holds a token that has just been made, with its secret."""

    secret: str = field(repr=False)
    """The token itself, for `Client(token=...)`. The server cannot show it again."""
    info: TokenInfo


@final
class AsyncTokens:
    """Manages tokens. A new token cannot allow more, or last longer, than the one that makes it."""

    @staticmethod
    async def create(
        name: str | None = None,
        *,
        project: str | None = None,
        sandbox: str | None = None,
        user: str | None = None,
        read_only: bool = False,
        operator: bool = False,
        expires: Duration | None = None,
        jwt: bool = False,
        client: Client | None = None,
    ) -> NewToken:
        """Make a token for a project, one `sandbox` in it, or one `user` of that sandbox.

        `name` is a label for people. By default the token `expires` in 30 days, or with the
        caller's token if sooner. With `jwt` it has the claims that Vercel's clients read.
        """
        body = present(
            name=name,
            project=project,
            sandbox=sandbox,
            user=user,
            readOnly=read_only,
            operator=operator,
            expiration=milliseconds(expires, "expires"),
            form="jwt" if jwt else "opaque",
        )
        answer = await Api.of(client).json(Call("POST", _TOKENS, body=body))
        return NewToken(secret=answer["secret"], info=parse(TokenInfo, answer["token"]))

    @staticmethod
    async def list(*, client: Client | None = None) -> Sequence[TokenInfo]:
        """List the valid tokens that the caller may manage, newest first."""
        return [parse(TokenInfo, raw) async for raw in Api.of(client).pages(_TOKENS, "tokens", {})]

    @staticmethod
    async def revoke(token_id: str, *, client: Client | None = None) -> Sequence[TokenInfo]:
        """Revoke a token and all made with it, close their streams, and return those tokens."""
        answer = await Api.of(client).json(Call("DELETE", f"{_TOKENS}/{segment(token_id)}"))
        return [parse(TokenInfo, raw) for raw in answer["tokens"]]

    @staticmethod
    async def current(*, client: Client | None = None) -> TokenInfo:
        """Return what the caller's own token allows."""
        answer = await Api.of(client).json(Call("GET", "/pinfold/v1/whoami"))
        return parse(TokenInfo, answer["token"])

    @staticmethod
    async def dashboard_link(*, client: Client | None = None) -> str:
        """Make a link that signs one browser in with the caller's scope. It lasts five minutes."""
        api = Api.of(client)
        answer = await api.json(Call("POST", "/pinfold/v1/logins/codes"))
        # The code goes in the fragment, so that it reaches no proxy's log.
        return f"{api.client.url}/ui/#code={answer['code']}"


@final
class Tokens:
    """Manages tokens. A new token cannot allow more, or last longer, than the one that makes it."""

    create = static(waited(AsyncTokens.create))
    list = static(waited(AsyncTokens.list))
    revoke = static(waited(AsyncTokens.revoke))
    current = static(waited(AsyncTokens.current))
    dashboard_link = static(waited(AsyncTokens.dashboard_link))
