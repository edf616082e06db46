"""Terminals that outlive their clients."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response
from starlette.websockets import WebSocket

from pinfold.control.commands.actor import CommandRequest
from pinfold.control.commands.terminals.terminal import Terminal
from pinfold.model.errors import ForbiddenError
from pinfold.model.execution import TerminalSize
from pinfold.model.screens import LOGIN_SHELL, MAX_COLS, MAX_ROWS
from pinfold.model.units import DAY_MS
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, CallContext
from pinfold.server.interactive import converse
from pinfold.server.middleware.access import TICKET_PATH
from pinfold.server.output import may_keep_alive
from pinfold.server.present import answer, described
from pinfold.server.public_origin import websocket_origin
from pinfold.server.routes import SESSION, SESSION_EXTRAS

router = APIRouter(tags=["terminals"])

TERMINALS = SESSION_EXTRAS + "/terminals"
TERMINAL = TERMINALS + "/{terminal_id}"


class TerminalShape(fields.Body):
    command: shapes.Command
    name: str | None = None
    own: bool
    cols: int
    rows: int
    clients: int
    last_output_at: int | None = None


One = described("OneTerminal", terminal=TerminalShape)
Many = described("Terminals", terminals=list[TerminalShape])
Screen = described("Screen", text=str)
Ticket = described("Interactive", url=str, token=str)


class TerminalSizeBody(fields.Body):
    cols: Annotated[int, Field(ge=1, le=MAX_COLS, strict=True)] = 80
    rows: Annotated[int, Field(ge=1, le=MAX_ROWS, strict=True)] = 24


class TerminalBody(TerminalSizeBody):
    command: fields.Path | None = None
    args: list[fields.Text] | None = None
    name: fields.Identifier | None = None
    cwd: fields.Text | None = None
    env: fields.Environment | None = None
    user: fields.Identifier | None = None
    sudo: bool = False
    timeout: Annotated[int, Field(ge=1, le=3650 * DAY_MS, strict=True)] | None = None
    keep_alive: Annotated[int, Field(ge=1000, le=3650 * DAY_MS, strict=True)] | None = None


@router.post(SESSION + "/interactive", response_model=Ticket)
async def open_interactive(call: Call, session_id: str) -> Response:
    call.running(session_id)
    url = websocket_origin(call.request, call.plane.settings.server.public_url) + TICKET_PATH
    return answer(url=url, token=call.plane.tokens.issue_ticket(call.caller, session_id))


@router.websocket(TICKET_PATH)
async def interact(client: WebSocket) -> None:
    call = CallContext(client, client.app.state.plane, client.scope["caller"])
    await converse(client, call, client.scope["ticket_session_id"])


@router.post(TERMINALS, response_model=One)
async def start_terminal(call: Call, session_id: str, body: TerminalBody) -> Response:
    if body.keep_alive and call.caller.user:
        raise ForbiddenError("keepAlive extends the session, which a user's token may not do.")
    request = CommandRequest(
        argv=[body.command, *(body.args or ())] if body.command else LOGIN_SHELL,
        cwd=body.cwd,
        env=body.env or {},
        stdin=True,
        terminal=TerminalSize(body.cols, body.rows),
        timeout_ms=body.timeout,
        keeps_alive=bool(body.timeout) and may_keep_alive(call),
    )
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    terminal = await call.plane.terminals.start(
        actor, request, name=body.name, keep_alive_ms=body.keep_alive
    )
    return _one(call, terminal)


@router.get(TERMINALS, response_model=Many)
async def list_terminals(call: Call, session_id: str) -> Response:
    """Those that are running, newest first."""
    ids = [c.id for c in call.commands(session_id) if c.terminal and c.exit_code is None]
    return answer(terminals=[_present(call, _find(call, session_id, each)) for each in ids])


@router.get(TERMINAL, response_model=One)
async def get_terminal(call: Call, session_id: str, terminal_id: str) -> Response:
    return _one(call, _find(call, session_id, terminal_id))


@router.delete(TERMINAL, response_model=One)
async def close_terminal(call: Call, session_id: str, terminal_id: str) -> Response:
    terminal = _find(call, session_id, terminal_id)
    await call.plane.terminals.hang_up(terminal)
    return _one(call, terminal)


@router.get(TERMINAL + "/screen", response_model=Screen)
async def read_screen(call: Call, session_id: str, terminal_id: str) -> Response:
    return answer(text=await _find(call, session_id, terminal_id, follow=True).screen.text())


@router.post(TERMINAL + "/resize", response_model=One)
async def resize_screen(
    call: Call, session_id: str, terminal_id: str, body: TerminalSizeBody
) -> Response:
    terminal = _find(call, session_id, terminal_id, follow=True)
    terminal.resize(TerminalSize(body.cols, body.rows))
    return _one(call, terminal)


def _find(
    call: CallContext, session_id: str, terminal_id: str, *, follow: bool = False
) -> Terminal:
    return call.plane.terminals.of(call.command(session_id, terminal_id), follow=follow)


def _one(call: CallContext, terminal: Terminal) -> Response:
    return answer(terminal=_present(call, terminal))


def _present(call: CallContext, terminal: Terminal) -> present.Json:
    return present.without_absent(
        command=present.command(terminal.command.record),
        name=terminal.notes.name,
        own=terminal.command.record.user == call.caller.user,
        **terminal.size._asdict(),
        clients=len(terminal.viewers),
        lastOutputAt=terminal.command.spool.written_at,
    )
