"""These routes set a sandbox's network policy, show its log, and let callers in to its ports."""

import asyncio
import contextlib
from typing import Annotated, Literal

from fastapi import Path
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from pinfold.control.network.egress import suggest
from pinfold.control.sandboxes.configuration import ConfigChanges
from pinfold.control.sessions.live import Tunnel
from pinfold.model.egress import policy as network
from pinfold.model.egress.presets import PRESETS
from pinfold.model.errors import PinfoldError
from pinfold.model.units import DAY_MS
from pinfold.server.api.network_policy import NetworkPolicy, PolicyBody
from pinfold.server.api.sessions import OneSession, Session
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import EXTRAS, SESSION, SESSION_EXTRAS, WEBSOCKET, Routes

routes = Routes("network")

SANDBOX = EXTRAS + "/sandboxes/{name}"


class Connection(Shape[network.Connection]):
    """A connection is one attempt to reach something: by TCP, a DNS question or a UDP packet."""

    started_at: int
    protocol: Literal["dns", "tcp", "tls", "http", "udp"]
    host: str | None
    address: str | None
    port: int
    verdict: Literal["allowed", "denied", "blocked", "failed"]
    """It is `denied` by the policy, `blocked` whatever that says, or allowed and then `failed`."""
    rule: str
    detail: str | None
    brokered: bool
    sent_bytes: int
    received_bytes: int
    open: bool
    count: int
    """How many identical connections this entry stands for."""


Log = Answer("NetworkLog", connections=list[Connection])
Suggestion = Answer(
    "Suggestion", allow=list[str], exceptions=list[str], network_policy=NetworkPolicy
)
Presets = Answer("Presets", presets=dict[str, list[str]])
Keys = Answer("PublicKeys", keys=list[dict[str, str]])
Token = Answer("PreviewToken", token=str, expires_at=int)


class TokenBody(fields.Body):
    """This says how many milliseconds a preview token lasts."""

    expiration: Annotated[int, fields.between(1000, 365 * DAY_MS)] = DAY_MS


@routes.add("POST", SESSION + "/network-policy", acts(Scope.PROJECT, "network.update"), OneSession)
async def set_network_policy(call: Call, session_id: str, body: PolicyBody) -> Response:
    """Replace the sandbox's network policy, at once and for its later sessions."""
    name = call.running(session_id).record.sandbox_name
    changes = ConfigChanges(network=body.change())
    await call.plane.sandboxes.update(call.project, name, changes, snapshot_id=None)
    return OneSession(session=Session.of(call.plane.sessions.get(call.project, session_id)))


@routes.add("GET", SANDBOX + "/network/log", reads(Scope.SANDBOX), Log)
async def network_log(call: Call, name: str) -> Response:
    """List the connections of a sandbox's latest sessions, oldest first."""
    found = await call.plane.egress.connections(call.plane.sandboxes.get(call.project, name))
    return Log(connections=Connection.each(found))


@routes.add("GET", SANDBOX + "/network/suggestion", reads(Scope.SANDBOX), Suggestion)
async def suggest_policy(call: Call, name: str) -> Response:
    """Suggest a policy that would have let the refused connections through.

    `allow` has the denied hosts, and `networkPolicy` is the present policy with them added.
    `exceptions` has each blocked `host:port`, which only the operator can open.
    """
    sandbox = call.plane.sandboxes.get(call.project, name)
    policy = sandbox.config.network
    hosts, exceptions = suggest(await call.plane.egress.connections(sandbox), policy)
    suggested = NetworkPolicy.of(network.merged(policy, network.allowing(hosts)))
    return Suggestion(allow=hosts, exceptions=exceptions, network_policy=suggested)


@routes.add("GET", EXTRAS + "/network/presets", reads(Scope.PROJECT), Presets)
async def list_presets(call: Call) -> Response:
    """List the hosts of each preset, for the default image."""
    return Presets(presets={p: await call.plane.policies.hosts(call.project, p) for p in PRESETS})


@routes.add("GET", EXTRAS + "/network/jwks", reads(Scope.PROJECT), Keys)
async def forwarding_keys(call: Call) -> Response:
    """Get the keys that verify the token of a `forwardURL` request."""
    return Keys(**await call.plane.egress.public_keys())


@routes.add("POST", SANDBOX + "/preview-token", acts(Scope.SANDBOX, "preview.share"), Token)
async def preview_token(call: Call, name: str, body: TokenBody | None = None) -> Response:
    """Make a token for a sandbox's private previews.

    A visitor sends it in the header `X-Pinfold-Preview-Token`, or as `?pinfold_token=`.
    """
    sandbox = call.plane.sandboxes.get(call.project, name)
    lifetime_ms = (body or TokenBody()).expiration
    token, expires = call.plane.previews.issue_token(sandbox, call.caller, lifetime_ms)
    return Token(token=token, expires_at=expires)


@routes.add(WEBSOCKET, SESSION_EXTRAS + "/ports/{port}", acts(Scope.SANDBOX, "port.connect"))
async def forward_port(
    client: WebSocket, call: Call, session_id: str, port: Annotated[int, Path(ge=1, le=65535)]
) -> None:
    """Open a TCP connection to a port inside the sandbox.

    Binary messages are its bytes, at most 1 MiB each. A text message ends that direction.
    """
    with contextlib.closing(await call.using(session_id).dial(port)) as tunnel:
        await client.accept()
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(_to_client(tunnel, client))
                await _to_sandbox(client, tunnel)
        except* (WebSocketDisconnect, PinfoldError):
            pass


async def _to_sandbox(client: WebSocket, tunnel: Tunnel) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        # A peer that has stopped reading may still have an answer on its way out.
        with contextlib.suppress(PinfoldError):
            if message.get("bytes") is None:
                await tunnel.end_writing()
            else:
                await tunnel.write(message["bytes"])
    raise WebSocketDisconnect


async def _to_client(tunnel: Tunnel, client: WebSocket) -> None:
    while data := await tunnel.read():
        await client.send_bytes(data)
    await client.send_text("end")
