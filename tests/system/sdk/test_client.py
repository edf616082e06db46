import subprocess
import sys

import pytest

import pinfold
from tests.support.relay import answer

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def environment(monkeypatch, server):
    for name in ("PINFOLD_URL", "PINFOLD_TOKEN", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PINFOLD_HOME", str(server.home))


async def test_the_local_server_and_token_are_found(sdk, server):
    assert pinfold.Client().url == server.url
    assert "default" in [image.name for image in await sdk.Images.list()]
    assert await sdk.Images.list(client=pinfold.Client(url=server.url + "/"))


async def test_the_environment_names_a_server(sdk, server, relay, monkeypatch):
    monkeypatch.setenv("PINFOLD_URL", relay.url)
    monkeypatch.setenv("PINFOLD_TOKEN", server.token + "\n")
    assert await sdk.Images.list()
    assert server.token.encode() in relay.sent


async def test_the_local_token_goes_to_no_other_server(sdk, relay, monkeypatch):
    monkeypatch.setenv("PINFOLD_URL", relay.url)
    with pytest.raises(pinfold.AuthenticationError, match="PINFOLD_TOKEN"):
        await sdk.Images.list()
    assert not relay.sent


async def test_the_environments_token_goes_only_to_its_url(sdk, server, relay, monkeypatch):
    monkeypatch.setenv("PINFOLD_URL", server.url)
    monkeypatch.setenv("PINFOLD_TOKEN", server.token)
    with pytest.raises(pinfold.AuthenticationError):
        await sdk.Images.list(client=pinfold.Client(url=relay.url))
    assert not relay.sent


async def test_no_server_says_how_to_start_one(sdk, monkeypatch, tmp_path):
    monkeypatch.setenv("PINFOLD_HOME", str(tmp_path))
    with pytest.raises(pinfold.UnavailableError, match="pinfold server start"):
        await sdk.Images.list()


async def test_loopback_ignores_proxies(sdk, relay, monkeypatch):
    monkeypatch.setenv("http_proxy", relay.url)
    assert await sdk.Images.list()
    assert not relay.sent


async def test_other_hosts_go_through_the_proxy(sdk, relay, monkeypatch):
    monkeypatch.setenv("http_proxy", relay.url.replace("//", "//me:pw@"))
    relay.canned_answers = [answer(200, b'{"images": []}')]
    client = pinfold.Client(url="http://pinfold.invalid:81", token="t")
    assert await sdk.Images.list(client=client) == []
    assert relay.sent.startswith(b"GET http://pinfold.invalid:81/pinfold/v1/images ")
    assert b"Proxy-Authorization: Basic bWU6cHc=" in relay.sent


async def test_tokens_are_never_shown(sdk, server):
    client = pinfold.Client(token="hunter2")
    with pytest.raises(pinfold.AuthenticationError) as refused:
        await sdk.Images.list(client=client)
    with pytest.raises(pinfold.AuthenticationError) as malformed:
        pinfold.Client(token="hunter2\nX: y")
    assert "hunter2" not in repr([client, client._endpoint(), refused.value, malformed.value])


@pytest.mark.parametrize(
    "url", ["host:80", "ftp://h", "http://", "http://h:x", "http://u:p@h", "http://h/v2"]
)
def test_a_url_must_be_an_origin(url):
    with pytest.raises(pinfold.InvalidRequestError, match="http://HOST:PORT"):
        pinfold.Client(url=url)


def test_scripts_leave_nothing_unclosed(server):
    script = """
import asyncio, os, pinfold
for _ in range(2):
    print(len(asyncio.run(pinfold.AsyncImages.list())) == len(pinfold.Images.list()), flush=True)
"""
    argv = [sys.executable, "-X", "dev", "-W", "error::ResourceWarning", "-c", script]
    done = subprocess.run(argv, env=server.env, capture_output=True, text=True)
    assert done.stdout == "True\nTrue\n"
    assert "Warning" not in done.stderr
    assert "Traceback" not in done.stderr
