"""What the gateway does with a token that is due for renewal, when no server answers."""

import asyncio
import contextlib

import pytest

from pinfold.host.network import AccessToken
from pinfold.host.network.broker.access_tokens import AccessTokens
from pinfold.host.network.broker.messages import Request, Response


@contextlib.asynccontextmanager
async def provider(_):
    yield Response(200, [], None)


@pytest.mark.parametrize(("expires_at", "status"), [(2**53, 200), (1, 503)])
def test_a_token_serves_until_it_expires_when_the_server_dies(expires_at, status):
    asked = []

    def ask(key, refused):
        asked.append(key)
        return asyncio.get_running_loop().call_soon(tokens.lose_server)

    async def send():
        request = Request(b"POST", b"/", [], None)
        async with tokens.send("p/a.b", "a.test", request, lambda _: provider, print) as response:
            return response.status, response.body and await response.body.read()

    tokens = AccessTokens(ask)
    tokens.receive(AccessToken("p/a.b", "a.test", "secret", expires_at=expires_at), is_answer=False)
    found, body = asyncio.run(send())
    assert (found, asked) == (status, ["p/a.b"])
    assert status == 200 or b"server is not answering. Start it." in body
