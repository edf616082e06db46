import subprocess

import httpx
import httpx2
import pytest
from mcp.client.streamable_http import streamable_http_client

from pinfold import Sandbox
from tests.support.server import PINFOLD, TINY

TOKEN = "a-token-of-some-length"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


@pytest.mark.anyio
async def test_http_serves_only_those_with_the_token(environment, client, tiny, model_of):
    argv = [*PINFOLD, "mcp", "--http", "0", "--image", TINY, "--public-host", "mcp.test"]
    env = environment | {"PINFOLD_MCP_TOKEN": TOKEN}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:  # noqa: ASYNC220
        try:
            url = process.stderr.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            check_guards(url)
            for mode, command in (("legacy", "echo one > f"), ("auto", "cat f")):
                async with (
                    httpx2.AsyncClient(headers=BEARER, timeout=60) as http,
                    model_of(streamable_http_client(url, http_client=http), mode=mode) as model,
                ):
                    answer = await model.call("bash", command=command)
            assert answer == "Exit code 0.\nstdout:\none"
        finally:
            process.terminate()
        log = process.stderr.read()
    assert TOKEN not in log
    assert "Traceback" not in log
    assert [each.info.status for each in Sandbox.list(client=client)] == ["stopped"]


def check_guards(url):
    with httpx.Client(
        headers={"Accept": "application/json, text/event-stream"}, timeout=60
    ) as http:

        def status(headers):
            return http.post(url, json=HELLO, headers=headers).status_code

        assert status({}) == 401
        for wrong in ("Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, b"Bearer \xe9"):
            assert status({"Authorization": wrong}) == 401
        assert http.get(url).status_code == 401
        assert status(BEARER | {"Host": "rebound.test"}) == 421
        for origin in ("https://site.test", "http://localhost:1", "null"):
            assert status(BEARER | {"Origin": origin}) == 403
        assert status(BEARER) == 200
        assert status(BEARER | {"Host": "mcp.test", "Origin": "https://mcp.test"}) == 200


@pytest.mark.parametrize(
    ("flags", "token", "said"),
    [
        (["--http", "0"], "short", "PINFOLD_MCP_TOKEN"),
        (["--http", "0.0.0.0:0"], TOKEN, "--public-host"),
        (["--sandbox", "missing"], "", "missing"),
    ],
)
def test_a_bad_start_is_explained(environment, flags, token, said):
    env = environment | {"PINFOLD_MCP_TOKEN": token}
    result = subprocess.run(
        [*PINFOLD, "mcp", *flags], env=env, capture_output=True, text=True, input="", timeout=60
    )
    assert result.returncode
    assert said in result.stderr
