"""A terminal's WebSocket speaks Vercel's protocol (`start`) and Pinfold's own (`attach`)."""

import asyncio
import contextlib
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect

from pinfold.control.accounts.actor import CommandRequest
from pinfold.control.terminals.terminal import Terminal, Viewer
from pinfold.model.errors import InvalidRequestError, PinfoldError, error_body
from pinfold.model.machine.execution import TerminalSize
from pinfold.model.protocol.screens import LOGIN_SHELL, MAX_COLS, MAX_ROWS
from pinfold.model.units import KIB
from pinfold.server.api.commands.output import admit_follower, may_keep_alive
from pinfold.server.routing import fields
from pinfold.server.routing.answers import Reason, encode, without_absent
from pinfold.server.routing.call import CallContext
from pinfold.server.routing.streaming import first_of

OPENING_TIMEOUT_S = 30
_MESSAGE_BYTES = 64 * KIB
_FAILURE_CODES = {"executable_not_found": 127, "executable_not_runnable": 126}
_Length = Annotated[int, Field(ge=0, le=65535)] | None


class _Sized(fields.Body):
    """This is the base of a client's messages, each of which may carry its terminal's size."""

    cols: _Length = None
    rows: _Length = None

    @property
    def size(self) -> TerminalSize | None:
        """Return the size, or None for a client with no terminal, which sends none or zeroes."""
        if not (self.cols and self.rows):
            return None
        return TerminalSize(min(self.cols, MAX_COLS), min(self.rows, MAX_ROWS))


def _assignment(text: str) -> str:
    if text.find("=") < 1:
        raise ValueError("must look like NAME=VALUE")
    return text


class _Start(_Sized):
    """This first message starts a terminal that lasts only as long as the connection."""

    type: Literal["start"]
    command: fields.Path | None = None
    args: list[fields.Text] | None = None
    env: list[Annotated[fields.Text, AfterValidator(_assignment)]] | None = None
    cwd: fields.Text | None = None


class _Attach(_Sized):
    """This first message joins a terminal, from `cursor` in its output or else from its screen."""

    type: Literal["attach"]
    id: fields.Identifier
    cursor: fields.Offset | None = None


class _Resize(_Sized):
    """This message says that the client's terminal has changed its size."""

    type: Literal["resize"]


_Opening = TypeAdapter[_Start | _Attach](Annotated[_Start | _Attach, Field(discriminator="type")])


async def serve_terminal(client: WebSocket, call: CallContext, session_id: str) -> None:
    await client.accept()
    opening = None
    try:
        try:
            opening = await _opening(client)
            if isinstance(opening, _Start):
                await _serve_new(client, call, session_id, opening)
            else:
                await _serve_existing(client, call, session_id, opening)
        except PinfoldError as error:
            if isinstance(opening, _Start):  # Vercel's clients know of no error message.
                await client.send_bytes(f"{error.message}\r\n".encode(errors="replace"))
                await _send_json(client, "exit", code=_FAILURE_CODES.get(error.code, 1))
            else:
                await _send_json(
                    client, "error", error={**error_body(error), "status": error.status}
                )
        await client.close()
    except* WebSocketDisconnect:
        pass


async def _opening(client: WebSocket) -> _Start | _Attach:
    try:
        async with asyncio.timeout(OPENING_TIMEOUT_S):
            return _Opening.validate_json(await _receive(client))
    except TimeoutError:
        problem = "none came"
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{first['loc'][1]}: {first['msg']}" if first["loc"][1:] else "it is neither"
    raise InvalidRequestError(f'The first message must be a "start" or an "attach": {problem}.')


async def _serve_new(client: WebSocket, call: CallContext, session_id: str, start: _Start) -> None:
    """Start a terminal and hang it up when the client leaves, since it cannot reattach."""
    request = CommandRequest(
        argv=[start.command, *(start.args or ())] if start.command else LOGIN_SHELL,
        cwd=start.cwd,
        env=dict(each.split("=", 1) for each in start.env or ()),
        stdin=True,
        terminal=start.size or TerminalSize(80, 24),
        timeout_ms=None,
    )
    terminals = call.plane.terminals
    actor = await call.actor(session_id)
    with contextlib.ExitStack() as stack:
        stack.callback(admit_follower(call, actor.session.record.sandbox_id))
        terminal = await terminals.start(actor, request, transient=True)
        stack.callback(terminals.hang_up, terminal)
        viewer = stack.enter_context(terminal.attached(start.size, redraw=False))
        output = _pass_output(client, terminal, viewer, 0, extended=False)
        await first_of(_pass_input(client, terminal, viewer), output)
    await _send_json(client, "exit", code=terminal.command.record.exit_code)


async def _serve_existing(
    client: WebSocket, call: CallContext, session_id: str, attach: _Attach
) -> None:
    terminal = call.plane.terminals.of(await call.awake_command(session_id, attach.id), follow=True)
    with contextlib.ExitStack() as stack:
        stack.callback(admit_follower(call, terminal.command.record.sandbox_id, attach.id))
        viewer = stack.enter_context(terminal.attached(attach.size, redraw=attach.cursor is None))
        if may_keep_alive(call):
            stack.enter_context(terminal.keeping_session())
        await _send_json(client, "attached")
        output = _pass_output(client, terminal, viewer, attach.cursor, extended=True)
        await first_of(_pass_input(client, terminal, viewer), output)
    record = terminal.command.record
    await _send_json(client, "exit", code=record.exit_code, reason=Reason.maybe(record.reason))


async def _pass_input(client: WebSocket, terminal: Terminal, viewer: Viewer) -> None:
    """Pass on keys and resizes. Raise WebSocketDisconnect once the client leaves."""
    while True:
        if isinstance(message := await _receive(client), bytes):
            await terminal.type(viewer, message)
            continue
        with contextlib.suppress(ValidationError):  # Newer clients may send other messages.
            viewer.size = _Resize.model_validate_json(message).size
            terminal.favour(viewer)
        await asyncio.sleep(0)


async def _pass_output(
    client: WebSocket, terminal: Terminal, viewer: Viewer, cursor: int | None, *, extended: bool
) -> None:
    async with contextlib.aclosing(terminal.follow(viewer, cursor)) as output:
        async for piece in output:
            if isinstance(piece, bytes):
                await _send_bytes(client, piece)
            elif extended:
                await _send_json(client, "redraw")
                await _send_bytes(client, piece.data)
                await _send_json(client, "output", cursor=piece.cursor)
            else:
                await _send_bytes(client, piece.data)


async def _receive(client: WebSocket) -> str | bytes:
    message = await client.receive()
    if message["type"] != "websocket.receive":
        raise WebSocketDisconnect
    content: str | bytes = message.get("text") or message.get("bytes") or b""
    return content


async def _send_bytes(client: WebSocket, data: bytes) -> None:
    for start in range(0, len(data), _MESSAGE_BYTES):
        await client.send_bytes(data[start : start + _MESSAGE_BYTES])


async def _send_json(client: WebSocket, kind: str, **members: object) -> None:
    await client.send_text(encode(without_absent(type=kind, **members)).decode())
