"""This route carries an SSH connection to a sandbox."""

import contextlib

from starlette.websockets import WebSocket, WebSocketDisconnect

from pinfold.control.ssh import Sshd
from pinfold.model.errors import PinfoldError
from pinfold.server.api.commands.output import admit_follower, may_keep_alive
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import SESSION_EXTRAS, WEBSOCKET, Routes
from pinfold.server.routing.streaming import first_of

routes = Routes("ssh")


@routes.add(WEBSOCKET, SESSION_EXTRAS + "/ssh", acts(Scope.USER, "ssh.connect"))
async def connect_ssh(
    client: WebSocket, call: Call, session_id: str, user: fields.Identifier | None = None
) -> None:
    """Open an SSH connection, as `user` or else as the token's own user.

    Binary messages are its bytes, at most 1 MiB each. Log in under that user's name or as
    `_default`, with the method `none`. The host key is new each time.
    """
    actor = await call.actor(session_id, user=user)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(admit_follower(call, actor.session.record.sandbox_id))
        keep_alive = actor.session.keep_alive
        stack.enter_context(keep_alive.attended() if may_keep_alive(call) else keep_alive.in_use())
        sshd = await stack.enter_async_context(call.plane.ssh.connect(actor))
        # uvicorn raises an OSError if the client left while sshd was starting.
        with contextlib.suppress(WebSocketDisconnect, OSError):
            await client.accept()
            with contextlib.suppress(PinfoldError, TimeoutError):
                await first_of(_to_sandbox(client, sshd), _to_client(sshd, client))
            await client.close()


async def _to_sandbox(client: WebSocket, sshd: Sshd) -> None:
    while (message := await client.receive())["type"] == "websocket.receive":
        # An sshd that has exited may still have its last words on their way out.
        with contextlib.suppress(PinfoldError):
            await sshd.write(message.get("bytes") or b"")
    raise WebSocketDisconnect


async def _to_client(sshd: Sshd, client: WebSocket) -> None:
    while data := await sshd.read():
        await client.send_bytes(data)
