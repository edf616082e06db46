"""Serves MCP over stdio or HTTP, and releases the model's sandboxes when that ends."""

import asyncio
import hashlib
import hmac
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pinfold.integrations.mcp.large_answers import large_answers_as_json
from pinfold.integrations.mcp.resources import Grant, Resources
from pinfold.integrations.mcp.server import build_server
from pinfold.integrations.mcp.sweeper import sweeping

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_GRACE_SECONDS = 1


@dataclass(frozen=True)
class Http:
    """Says where to serve HTTP, and which token clients must send."""

    listener: socket.socket
    token: str = field(repr=False)
    public_hosts: Sequence[str]
    """The host names by which clients may reach the MCP server, besides loopback's."""


async def serve(grant: Grant, http: Http | None) -> None:
    """Serve until stdin ends or a signal comes, then apply `on_exit` to what the model made."""
    resources = Resources(grant)
    with sweeping(grant.client, resources.prefix) if grant.on_exit == "delete" else nullcontext():
        await _serve(resources, http)


async def _serve(resources: Resources, http: Http | None) -> None:
    server, loop = build_server(resources), asyncio.get_running_loop()
    signalled: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        # uvicorn takes these over while it runs, and passes them on once it has shut down.
        signal.signal(number, lambda got, _: loop.call_soon_threadsafe(signalled.put_nowait, got))
    serving = asyncio.create_task(_serve_http(server, http) if http else server.run_stdio_async())
    interruption = asyncio.create_task(signalled.get())
    await asyncio.wait([serving, interruption], return_when=asyncio.FIRST_COMPLETED)
    for line in await resources.release():
        print(line, file=sys.stderr, flush=True)
    if not serving.done():
        # A thread is reading stdin, and an ordinary exit would wait for it.
        signal.signal(interruption.result(), signal.SIG_DFL)
        signal.raise_signal(interruption.result())
    await serving


async def _serve_http(server: MCPServer, http: Http) -> None:
    port = http.listener.getsockname()[1]
    hosts = [f"{host}:*" for host in (*_LOOPBACK, *http.public_hosts)]
    origins = [f"http://{host}:{port}" for host in _LOOPBACK]
    security = TransportSecuritySettings(
        allowed_hosts=[*hosts, *_LOOPBACK, *http.public_hosts],
        # Other ports and names of this machine are left out, since they serve previews.
        allowed_origins=[*origins, *(f"https://{host}" for host in http.public_hosts)],
    )
    app = large_answers_as_json(server.streamable_http_app(transport_security=security))
    config = uvicorn.Config(
        _require_token(app, http.token),
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    await uvicorn.Server(config).serve([http.listener])


def _require_token(app: ASGIApp, token: str) -> ASGIApp:
    # Digests have one length, so the time taken does not show the token's either.
    wanted = hashlib.sha256(token.encode()).digest()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
            digest = hashlib.sha256(given.strip().encode()).digest()
            if not hmac.compare_digest(digest, wanted) or scheme.lower() != "bearer":
                text = "Send the value of PINFOLD_MCP_TOKEN as `Authorization: Bearer TOKEN`.\n"
                refusal = PlainTextResponse(text, 401, {"WWW-Authenticate": "Bearer"})
                return await refusal(scope, receive, send)
        return await app(scope, receive, send)

    return guarded
