"""The broker adds a subscription's access token to requests, and has the server renew it.

A token is kept apart from the rules that name it, since a change of rules cuts open connections.
The refresh token never comes here.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable

from pinfold.host.network.broker.messages import BrokerError, FixedBody, Handler, Request, Response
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
        self,
        key: str,
        host: str,
        request: Request,
        sender: Callable[[AccessToken], Handler],
        note: Callable[[str], None],
    ) -> AsyncIterator[Response]:
        """Send a request for `host` with a valid token, or answer and `note` why there is none."""
        try:
            token = await self._valid(key)
            # A body is spent by the first try, so only the client can send that again.
            for _ in range(1 if request.body else 2):
                if token.host != host:
                    raise _NoTokenError(_FINAL, f"This login is for {token.host}, not for {host}.")
                async with sender(token)(request) as response:
                    if response.status != 401:
                        yield response
                        return
                token = await self._replacement(token)
            raise _NoTokenError(_PASSING, "The login has just been renewed. Try again.")
        except _NoTokenError as error:
            note(str(error))
            yield error.response()

    async def _valid(self, key: str) -> AccessToken:
        token = self._known.get(key)
        if token is None or now_ms() >= token.renew_at:
            is_valid = token is not None and now_ms() < token.expires_at
            patience = _PATIENCE_WHILE_VALID_S if is_valid else _PATIENCE_S
            token = await self._renewed(key, None, patience) or self._known.get(key)
        if token is None or now_ms() >= token.expires_at:
            raise _unusable(token)
        return token

    async def _replacement(self, refused: AccessToken) -> AccessToken:
        latest = await self._renewed(refused.key, refused.issued_at, _PATIENCE_S)
        if latest and latest.secret and latest.issued_at != refused.issued_at:
            return latest
        if latest is None or latest.problem:
            raise _unusable(latest)
        advice = log_in_again(refused.key.rpartition("/")[2])
        raise _NoTokenError(_FINAL, f"{refused.host} refuses the login. {advice}")

    async def _renewed(self, key: str, refused: int | None, patience: float) -> AccessToken | None:
        """Return the server's answer, for which all requests share one question, or None."""
        if key not in self._asked:
            if not self._ask(key, refused):
                return None
            self._asked[key] = asyncio.get_running_loop().create_future()
        asked = self._asked[key]
        await asyncio.wait([asked], timeout=patience)
        return asked.result() if asked.done() else None


class _NoTokenError(BrokerError):
    """A request cannot be sent, since its subscription has no token that works."""

    def response(self) -> Response:
        """Answer in the form that both providers use, so that agents show the message."""
        kind = "invalid_request_error" if self.status == _FINAL else "api_error"
        error = {"type": kind, "message": f"pinfold: {self}"}
        body = json.dumps({"type": "error", "error": error}).encode()
        headers = [(b"Content-Type", b"application/json"), (b"Content-Length", b"%d" % len(body))]
        return Response(self.status, headers, FixedBody(body))


def _unusable(token: AccessToken | None) -> _NoTokenError:
    if token is None or not token.problem:
        return _NoTokenError(_PASSING, _SERVER_DOWN)
    return _NoTokenError(_FINAL if token.has_ended else _PASSING, token.problem)
