"""What the server makes of each answer to a refresh, over real TLS on a pair of sockets."""

import asyncio
import contextlib
import http.client
import http.server
import json
import socket
import threading

import pytest

from pinfold.control.network.subscription_store import SubscriptionStore
from pinfold.control.network.subscriptions import Subscriptions
from pinfold.control.network.token_endpoint import LoginEndedError, RefreshError, refresh
from pinfold.control.vault import Vault
from pinfold.model.egress.subscriptions import Login
from pinfold.model.units import MINUTE_MS, now_ms
from tests.support.network import Authority, reply

OLD = Login("openai", "old-access-" * 2, "old-refresh-" * 2, 0)
NEW = {"access_token": "new-access-" * 2, "refresh_token": "new-refresh-" * 2}


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path)


def provider(ca, status, answer, on_request=lambda: None):
    """Return a connection to a provider that gives this answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            on_request()
            reply(
                self, status, (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            )

    def serve():
        with contextlib.suppress(OSError), ca.accept(theirs) as stream:
            Handler(stream, ("", 0), None)

    ours, theirs = socket.socketpair()
    threading.Thread(target=serve, daemon=True).start()
    return ours


@pytest.mark.parametrize(
    ("status", "answer", "has_ended"),
    [
        (400, {"error": "invalid_grant"}, True),
        (401, {"error": {"code": "refresh_token_reused"}}, True),
        (401, {"error": {"code": "a_new_reason"}}, True),
        (401, "<html>Sign in to the company's proxy</html>", False),
        (403, "<html>Checking your browser</html>", False),
        (400, {"error": "invalid_request"}, False),
        (429, {"error": {"code": "rate_limit_exceeded"}}, False),
        (503, {"error": "invalid_grant"}, False),
        (302, "", False),
        (200, {"access_token": "with a\r\nline break in it"}, False),
    ],
)
def test_only_the_providers_own_refusal_ends_a_login(ca, status, answer, has_ended):
    with pytest.raises(RefreshError) as raised:
        refresh(OLD, provider(ca, status, answer), ca.pem)
    assert isinstance(raised.value, LoginEndedError) == has_ended


def test_a_refresh_trusts_what_the_gateway_does_and_no_more(ca):
    asked = threading.Event()
    with pytest.raises(RefreshError, match="certificate did not verify"):
        refresh(OLD, provider(ca, 200, NEW, asked.set), "")
    assert not asked.is_set()
    login = refresh(OLD, provider(ca, 200, NEW), f"# Société's proxy\n{ca.pem}")
    assert login.refresh_token == NEW["refresh_token"]


def test_a_token_that_seems_born_expired_is_not_refreshed_at_each_call(ca):
    began = now_ms()
    login = refresh(OLD, provider(ca, 200, NEW | {"expires_in": 0}), ca.pem)
    assert login.expires_at >= began + MINUTE_MS


def test_a_slow_answer_is_waited_for(ca, monkeypatch):
    patiences, receive = [], http.client.HTTPSConnection.getresponse
    monkeypatch.setattr(
        http.client.HTTPSConnection,
        "getresponse",
        lambda client: patiences.append(client.sock.gettimeout()) or receive(client),
    )
    refresh(OLD, provider(ca, 200, NEW), ca.pem)
    assert patiences == [120]


def test_a_closing_server_stores_the_one_answer_that_it_is_waiting_for(ca, tmp_path):
    asked, closing, dialled = threading.Event(), threading.Event(), []
    store = SubscriptionStore(tmp_path / "subscriptions", Vault(tmp_path))

    class Gateway:
        def listen_for_tokens(self, listener):
            self.ask = listener

        def give_token(self, token, *, is_answer):
            assert "refresh" not in token.secret

        async def dial(self, host, port):
            dialled.append(host)
            return provider(ca, 200, NEW, lambda: (asked.set(), closing.wait(300)))

    async def serve():
        subscriptions = Subscriptions(store, gateway := Gateway(), ca.pem)
        key = (await subscriptions.save("shop", "codex.laptop", OLD)).key
        for _ in range(2):
            gateway.ask(key, None)
        await asyncio.to_thread(asked.wait, 300)
        asyncio.get_running_loop().call_soon(closing.set)
        await subscriptions.close()
        closing.set()
        return store.load()[key].login

    assert asyncio.run(serve()).refresh_token == NEW["refresh_token"]
    assert dialled == ["auth.openai.com"]
