import asyncio
import contextlib
import sys

import httpx
import pytest

from tests.support.upstreams import UPSTREAM_CA, Upstream, server_context
from tests.unit.host.network.broker.rig import CA, CA_KEY, HOST, SIGNING_KEY, client_context


@pytest.mark.anyio
async def test_serving_imports_nothing():
    """The gateway cannot import once it has confined itself."""
    script = """
import asyncio, socket, sys, uvloop
from pinfold.host.network.broker.serving import Broker
from pinfold.host.network import Limits, SessionNetwork
from pinfold.host.network.buffers import ConnectionAccount, SessionBudget, GatewayBudget
from pinfold.model.egress.policy import Match, Matcher, Policy, Rule
ca, extra, key, signing, port = sys.stdin.read().split("|")
class Meter:
    sent = received = note = lambda self, value: None
async def dial(host, _):
    sock = socket.socket()
    sock.connect(("127.0.0.1", int(port)))
    sock.setblocking(False)
    return sock
async def main():
    listener = socket.create_server(("127.0.0.1", 0))
    here = listener.getsockname()[1]
    print(here, flush=True)
    before = set(sys.modules)
    broker = Broker(SessionNetwork(Policy("custom"), ca, key, {}, signing), extra)
    rules = [
        Rule(Match(Matcher("regex", "^/f")), forward_url="https://localhost/p"),
        Rule(headers={"Authorization": "Basic dXNlcjpwYXNzd29yZA=="}),
    ]
    for _ in range(2):
        client = listener.accept()[0]
        client.setblocking(False)
        account = ConnectionAccount(SessionBudget(GatewayBudget(Limits)), client)
        await broker.serve(
            account, host="localhost", port=here, tls=True, rules=rules, rules_for=None,
            dial=dial, meter=Meter(),
        )
        account.close()
    print(sorted(set(sys.modules) - before))
uvloop.run(main())
"""
    pipe = asyncio.subprocess.PIPE
    async with Upstream(context=server_context(HOST, ["h2"])) as upstream:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-c", script, stdin=pipe, stdout=pipe
        )
        try:
            child.stdin.write(f"{CA}|{UPSTREAM_CA}|{CA_KEY}|{SIGNING_KEY}|{upstream.port}".encode())
            child.stdin.close()
            url = f"https://{HOST}:{int(await child.stdout.readline())}"
            for path, http2 in (("/f", True), ("/x", False)):
                options = {"verify": client_context(), "http2": http2, "trust_env": False}
                async with httpx.AsyncClient(**options, timeout=60) as client:
                    assert (await client.get(url + path)).status_code == 200
            assert await child.stdout.read() == b"[]\n"
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()
