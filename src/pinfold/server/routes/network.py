"""A sandbox's network: its policy, its log, and the ways in."""

import asyncio
import contextlib
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import Field
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketDisconnect

from pinfold.control.network.egress import suggest
from pinfold.control.sandboxes.configuration import ConfigChanges
from pinfold.control.sessions.live import Tunnel
from pinfold.model.errors import PinfoldError
from pinfold.model.network import allowing, merged
from pinfold.model.presets import PRESETS
from pinfold.model.units import DAY_MS
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call
from pinfold.server.policy import PolicyBody, present_policy
from pinfold.server.present import answer, described
from pinfold.server.routes import EXTRAS, SESSION, SESSION_EXTRAS
from pinfold.server.routes.sessions import One as OneSession

router = APIRouter(tags=["network"])

SANDBOX_EXTRAS = EXTRAS + "/sandboxes/{name}"
Log = described("NetworkLog", connections=list[shapes.Connection])
Suggestion = described(
    "Suggestion", allow=list[str], exceptions=list[str], network_policy=shapes.NetworkPolicy
)
Presets = described("Presets", presets=dict[str, list[str]])
Keys = described("PublicKeys", keys=list[dict[str, str]])
Token = described("PreviewToken", token=str, expires_at=int)


class TokenBody(fields.Body):
    expiration: Annotated[int, Field(ge=1000, le=365 * DAY_MS, strict=True)] = DAY_MS


@router.post(SESSION + "/network-policy", response_model=OneSession)
async def set_network_policy(call: Call, session_id: str, body: PolicyBody) -> Response:
    name = call.running(session_id).record.sandbox_name
    changes = ConfigChanges(network=body.change())
    await call.plane.sandboxes.update(call.project, name, changes, snapshot_id=None)
    return answer(session=present.session(call.plane.sessions.get(call.project, session_id)))


@router.get(SANDBOX_EXTRAS + "/network/log", response_model=Log)
async def network_log(call: Call, name: str) -> Response:
    found = await call.plane.egress.connections(call.plane.sandboxes.get(call.project, name))
    return answer(connections=[present.connection(each) for each in found])


@router.get(SANDBOX_EXTRAS + "/network/suggestion", response_model=Suggestion)
async def suggest_policy(call: Call, name: str) -> Response:
    sandbox = call.plane.sandboxes.get(call.project, name)
    policy = sandbox.config.network
    hosts, exceptions = suggest(await call.plane.egress.connections(sandbox), policy)
    suggested = present_policy(merged(policy, allowing(hosts)))
    return answer(allow=hosts, exceptions=exceptions, networkPolicy=suggested)


@router.get(EXTRAS + "/network/presets", response_model=Presets)
async def list_presets(call: Call) -> Response:
    return answer(presets={p: await call.plane.policies.hosts(call.project, p) for p in PRESETS})


@router.get(EXTRAS + "/network/jwks", response_model=Keys)
async def forwarding_keys(call: Call) -> Response:
    return answer(**await call.plane.egress.public_keys())


@router.post(SANDBOX_EXTRAS + "/preview-token", response_model=Token)
async def preview_token(call: Call, name: str, body: TokenBody | None = None) -> Response:
    sandbox = call.plane.sandboxes.get(call.project, name)
    lifetime_ms = (body or TokenBody()).expiration
    token, expires = call.plane.previews.issue_token(sandbox, call.caller, lifetime_ms)
    return answer(token=token, expiresAt=expires)


@router.websocket(SESSION_EXTRAS + "/ports/{port}")
async def forward_port(
    client: WebSocket, session_id: str, port: Annotated[int, Path(ge=1, le=65535)]
) -> None:
    """Binary messages are the connection's bytes. A text message ends that direction."""
    session = client.app.state.plane.sessions.running(client.scope["caller"].project, session_id)
    with contextlib.closing(await session.dial(port)) as tunnel:
        await client.accept()
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(_outwards(tunnel, client))
                await _inwards(client, tunnel)
        except* (WebSocketDisconnect, PinfoldError):
            pass


async def _inwards(client: WebSocket, tunnel: Tunnel) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        # A peer that has stopped reading may still have an answer on its way out.
        with contextlib.suppress(PinfoldError):
            if message.get("bytes") is None:
                await tunnel.end_writing()
            else:
                await tunnel.write(message["bytes"])
    raise WebSocketDisconnect


async def _outwards(tunnel: Tunnel, client: WebSocket) -> None:
    while data := await tunnel.read():
        await client.send_bytes(data)
    await client.send_text("end")
