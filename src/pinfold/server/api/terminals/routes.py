"""These routes manage terminals, which outlive the clients that attach to them."""

from typing import Annotated

from starlette.responses import Response
from starlette.websockets import WebSocket

from pinfold.control.accounts.actor import CommandRequest
from pinfold.control.terminals.terminal import Terminal
from pinfold.model.errors import ForbiddenError
from pinfold.model.machine.execution import TerminalSize
from pinfold.model.protocol.screens import LOGIN_SHELL, MAX_COLS, MAX_ROWS
from pinfold.model.units import DAY_MS
from pinfold.server.api.commands.output import Command, may_keep_alive
from pinfold.server.api.terminals.origin import websocket_origin
from pinfold.server.api.terminals.websocket import serve_terminal
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import Call, CallContext
from pinfold.server.routing.routes import EXTRAS, SESSION, SESSION_EXTRAS, WEBSOCKET, Routes

routes = Routes("terminals")

TERMINALS = SESSION_EXTRAS + "/terminals"
TERMINAL = TERMINALS + "/{terminal_id}"
SOCKET = EXTRAS + "/interactive"


class TerminalShape(Shape[Terminal]):
    """A terminal is a command with a screen, which clients can attach to and leave."""

    read = Reader[Terminal]()
    command: Command = read(lambda t: Command.of(t.command.record))
    name: str | None = read(lambda t: t.notes.name)
    own: bool
    """Whether it runs as the token's own user."""
    cols: int = read(lambda t: t.size.cols)
    rows: int = read(lambda t: t.size.rows)
    clients: int = read(lambda t: len(t.viewers))
    last_output_at: int | None = read(lambda t: t.command.spool.written_at)


OneTerminal = Answer("OneTerminal", terminal=TerminalShape)
Terminals = Answer("Terminals", terminals=list[TerminalShape])
Screen = Answer("Screen", text=str)
Ticket = Answer("Interactive", url=str, token=str)


class TerminalSizeBody(fields.Body):
    """This is a terminal's size in characters."""

    cols: Annotated[int, fields.between(1, MAX_COLS)] = 80
    rows: Annotated[int, fields.between(1, MAX_ROWS)] = 24


class TerminalBody(TerminalSizeBody):
    """This describes a terminal to start. Without a `command`, it runs the login shell."""

    command: fields.Path | None = None
    args: fields.Arguments | None = None
    name: fields.Identifier | None = None
    cwd: fields.Text | None = None
    env: fields.Environment | None = None
    user: fields.Identifier | None = None
    sudo: bool = False
    timeout: fields.CommandTimeout | None = None
    keep_alive: Annotated[int, fields.between(1000, 3650 * DAY_MS)] | None = None
    """Keep the session until the terminal has gone this long with no output and no client."""


@routes.add("POST", SESSION + "/interactive", acts(Scope.USER, "terminal.ticket"), Ticket)
async def open_interactive(call: Call, session_id: str) -> Response:
    """Get the `url` of the terminals' WebSocket, and a ticket for it that lasts a minute.

    For a caller on another machine, `url` is made from `server.public_url`. If that is unset, it
    follows `Forwarded`, or `X-Forwarded-Proto` and `X-Forwarded-Host`, or `Host`.
    """
    call.running(session_id)
    url = websocket_origin(call.request, call.plane.settings.server.public_url) + SOCKET
    return Ticket(url=url, token=call.plane.tokens.tickets.issue(call.caller, session_id))


@routes.add(WEBSOCKET, SOCKET, acts(Scope.USER, "terminal.connect", credential="ticket"))
async def interact(client: WebSocket, call: Call) -> None:
    """Start a terminal or attach to one. It takes a ticket as `?token=`, in place of a token.

    Binary messages are the terminal's bytes. Text messages are JSON with a `type`, and the first
    must be a `start` or an `attach`.
    """
    await serve_terminal(client, call, client.scope["ticket_session_id"])


@routes.add(
    "POST",
    TERMINALS,
    acts(Scope.USER, "terminal.start"),
    OneTerminal,
    body_limit=fields.COMMAND_BODY_BYTES,
)
async def start_terminal(call: Call, session_id: str, body: TerminalBody) -> Response:
    """Start a terminal. A `name` that the user already has in use gets 409."""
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
    return OneTerminal(terminal=_present(call, terminal))


@routes.add("GET", TERMINALS, acts(Scope.USER, action=None), Terminals)
async def list_terminals(call: Call, session_id: str) -> Response:
    """List the terminals that are running, newest first."""
    ids = [c.id for c in call.commands(session_id) if c.terminal and c.exit_code is None]
    return Terminals(terminals=[_present(call, _find(call, session_id, each)) for each in ids])


@routes.add("GET", TERMINAL, acts(Scope.USER, action=None), OneTerminal)
async def get_terminal(
    call: Call, session_id: str, terminal_id: str, resume: bool = False
) -> Response:
    """Get a terminal by the id of its command. `resume=true` resumes it if it is paused."""
    if resume:
        await call.awake_command(session_id, terminal_id)
    return OneTerminal(terminal=_present(call, _find(call, session_id, terminal_id)))


@routes.add("DELETE", TERMINAL, acts(Scope.USER, "terminal.close"), OneTerminal)
async def close_terminal(call: Call, session_id: str, terminal_id: str) -> Response:
    """Hang up a terminal, and answer once it has ended."""
    await call.awake_command(session_id, terminal_id)
    terminal = _find(call, session_id, terminal_id)
    await call.plane.terminals.hang_up(terminal)
    return OneTerminal(terminal=_present(call, terminal))


@routes.add("GET", TERMINAL + "/screen", acts(Scope.USER, "terminal.read"), Screen)
async def read_screen(call: Call, session_id: str, terminal_id: str) -> Response:
    """Get the text on a terminal's screen."""
    await call.awake_command(session_id, terminal_id)
    return Screen(text=await _find(call, session_id, terminal_id, follow=True).screen.text())


@routes.add("POST", TERMINAL + "/resize", acts(Scope.USER, "terminal.resize"), OneTerminal)
async def resize_screen(
    call: Call, session_id: str, terminal_id: str, body: TerminalSizeBody
) -> Response:
    """Set a terminal's size."""
    await call.awake_command(session_id, terminal_id)
    terminal = _find(call, session_id, terminal_id, follow=True)
    terminal.resize(TerminalSize(body.cols, body.rows))
    return OneTerminal(terminal=_present(call, terminal))


def _find(
    call: CallContext, session_id: str, terminal_id: str, *, follow: bool = False
) -> Terminal:
    return call.plane.terminals.of(call.command(session_id, terminal_id), follow=follow)


def _present(call: CallContext, terminal: Terminal) -> TerminalShape:
    return TerminalShape.of(terminal, own=terminal.command.record.user == call.caller.user)
