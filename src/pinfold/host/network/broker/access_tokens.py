"""The broker adds a subscription's access token to requests, and has the server renew it.

A token is kept apart from the rules that name it, since a change of rules cuts open connections.
The refresh token never comes here.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable

from pinfold.host.network.broker.messages import FixedBody, Handler, Request, Response
from pinfold.host.network.settings import AccessToken
from pinfold.model.egress.subscriptions import log_in_again
from pinfold.model.units import now_ms

_PATIENCE_S = 60
_PATIENCE_WHILE_VALID_S = 5
_SERVER_DOWN = "The login needs renewing, and Pinfold's server is not answering. Start it."
_FINAL, _PASSING = 400, 503
"""Agents retry a 503 and show a 400. At a 401 they would try to refresh their placeholder."""

Ask = Callable[[str, int | None], bool]
"""Asks the server for a subscription's token, naming any that its provider has just refused.

It returns False if there is no server to ask.
"""


class AccessTokens:
    """Holds each subscription's latest access token, for all sessions."""

    def __init__(self, ask: Ask = lambda key, refused: False) -> None:
        self._ask = ask
        self._known: dict[str, AccessToken] = {}
        self._asked: dict[str, asyncio.Future[AccessToken | None]] = {}

    def get(self, key: str) -> AccessToken | None:
        return self._known.get(key)

    def receive(self, token: AccessToken, *, is_answer: bool) -> None:
        if token.secret:
            self._known[token.key] = token
        else:
            self._known.pop(token.key, None)
        if is_answer and (asked := self._asked.pop(token.key, None)):
            asked.set_result(token)

    def ask_again(self) -> None:
        """Repeat the open questions, which a server that was starting did not hear."""
        for key in self._asked:
            self._ask(key, None)

    def lose_server(self) -> None:
        """Let the requests that wait for the server go on with what is known."""
        while self._asked:
            self._asked.popitem()[1].set_result(None)

    @contextlib.asynccontextmanager
    async def send(
        self, key: str, host: str, request: Request, sender: Callable[[AccessToken], Handler]
    ) -> AsyncIterator[Response]:
        """Send a request for `host` with a valid token, or answer with why there is none."""
        token = self._known.get(key)
        if token is None or now_ms() >= token.renew_at:
            is_valid = token is not None and now_ms() < token.expires_at
            patience = _PATIENCE_WHILE_VALID_S if is_valid else _PATIENCE_S
            token = await self._renewed(key, None, patience) or self._known.get(key)
        if token is None or now_ms() >= token.expires_at:
            yield _unusable(token)
            return
        if token.host != host:
            yield _error(_FINAL, f"This login is for {token.host}, and not for {host}.")
            return
        async with sender(token)(request) as response:
            if response.status != 401:
                yield response
                return
        yield await self._after_refusal(token)

    async def _after_refusal(self, refused: AccessToken) -> Response:
        """Have a refused token replaced. The body is spent, so the client must send it again."""
        latest = await self._renewed(refused.key, refused.issued_at, _PATIENCE_S)
        if latest and latest.secret and latest.issued_at != refused.issued_at:
            return _error(_PASSING, "The login has just been renewed. Try again.")
        if latest is None or latest.problem:
            return _unusable(latest)
        advice = log_in_again(refused.key.rpartition("/")[2])
        return _error(_FINAL, f"{refused.host} refuses the login. {advice}")

    async def _renewed(self, key: str, refused: int | None, patience: float) -> AccessToken | None:
        """Return the server's answer, for which all requests share one question, or None."""
        if key not in self._asked:
            if not self._ask(key, refused):
                return None
            self._asked[key] = asyncio.get_running_loop().create_future()
        asked = self._asked[key]
        await asyncio.wait([asked], timeout=patience)
        return asked.result() if asked.done() else None


def _unusable(token: AccessToken | None) -> Response:
    if token is None or not token.problem:
        return _error(_PASSING, _SERVER_DOWN)
    return _error(_FINAL if token.has_ended else _PASSING, token.problem)


def _error(status: int, message: str) -> Response:
    """Make an error in the form that both providers use, so that agents show its message."""
    kind = "invalid_request_error" if status == _FINAL else "api_error"
    error = {"type": kind, "message": f"pinfold: {message}"}
    body = json.dumps({"type": "error", "error": error}).encode()
    headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
    return Response(status, headers, FixedBody(body))
