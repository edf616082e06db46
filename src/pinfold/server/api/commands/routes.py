"""These routes start commands, and follow, feed and signal them."""

import base64
from typing import Annotated

from fastapi import Query
from pydantic import Field
from starlette.responses import Response

from pinfold.control.accounts.actor import CommandRequest
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.execution import SignalScope, TerminalSize
from pinfold.model.protocol import frames
from pinfold.model.protocol.screens import MAX_COLS, MAX_ROWS
from pinfold.model.units import KIB, MIB
from pinfold.server.api.commands import output
from pinfold.server.api.commands.output import Command, CommandFollower
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Json
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import BYTES, NDJSON, SESSION, SESSION_EXTRAS, Routes

routes = Routes("commands")

MAX_STDIN_BYTES = 512 * KIB
MAX_RAW_STDIN_BYTES = MIB

COMMAND = SESSION + "/cmd/{command_id}"
COMMAND_EXTRAS = SESSION_EXTRAS + "/cmd/{command_id}"
OneCommand = Answer("OneCommand", command=Command)
Commands = Answer("Commands", commands=list[Command])
Written = Answer("StdinWritten", command=Command, bytes_written=int)
Taken = Answer("StdinTaken", bytes_written=int)
Cursor = Annotated[int, Field(ge=0, le=2**63)]
ReaderName = Annotated[str | None, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
KeepAlive = Annotated[bool, Query(alias="keepAlive")]
_OUTPUT: Json = {NDJSON: {}, frames.CONTENT_TYPE: {}}


class SizeBody(fields.Body):
    """This is a terminal's size in characters."""

    cols: Annotated[int, fields.between(1, MAX_COLS)]
    rows: Annotated[int, fields.between(1, MAX_ROWS)]


class RunBody(fields.Body):
    """This describes a command to start."""

    command: fields.Path
    args: fields.Arguments | None = None
    cwd: fields.Text | None = None
    env: fields.Environment | None = None
    sudo: bool = False
    user: fields.Identifier | None = None
    idempotency_key: Annotated[str, Field(pattern=r"^[ -~]{1,128}$")] | None = None
    """If the same user has started a command with this key, in any session of the sandbox, the
    answer is that command, even if it has ended. With other arguments it is 409. A key is
    remembered while its command is among the sandbox's latest 1,000."""
    timeout: fields.CommandTimeout | None = None
    attach_stdin: bool = False
    pty: SizeBody | None = None
    """Run it on a terminal of this size."""
    wait: bool = False
    logs: bool = False
    pinfold_reader: ReaderName = None
    """A name for this reader, to have the output kept until it confirms that it has arrived."""
    pinfold_keep_alive: bool = False
    """Keep a session that has the default timeout alive for this command, as Pinfold's SDK does."""


class KillBody(fields.Body):
    """This names a signal, and its `scope`: the process, its group, or `all` that it started."""

    signal: Annotated[int, fields.between(0, 64)] = 15
    scope: SignalScope = "group"


def _decode(text: str) -> bytes:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequestError("data: is not base64.") from None
    if len(data) > MAX_STDIN_BYTES:
        raise InvalidRequestError(f"data: holds over {MAX_STDIN_BYTES:,} bytes. Send it in parts.")
    return data


class StdinBody(fields.Body):
    """This has at most 512 KiB of base64 `data` to write at `offset`. `close` then ends stdin."""

    data: str | None = None
    offset: fields.Offset | None = None
    close: bool = False


@routes.add(
    "POST",
    SESSION + "/cmd",
    acts(Scope.USER, "command.run"),
    OneCommand,
    streams=_OUTPUT,
    ignores=("wait", "logs"),  # Vercel's Python client repeats them in the query.
    body_limit=fields.COMMAND_BODY_BYTES,
)
async def run_command(call: Call, session_id: str, body: RunBody) -> Response:
    """Start a command. With `wait`, stream until it exits, and with `logs` include its output."""
    keeps_alive = body.pinfold_keep_alive and output.may_keep_alive(call)
    request = CommandRequest(
        argv=[body.command, *(body.args or ())],
        cwd=body.cwd,
        env=body.env or {},
        stdin=body.attach_stdin,
        terminal=TerminalSize(body.pty.cols, body.pty.rows) if body.pty else None,
        timeout_ms=body.timeout,
        key=body.idempotency_key,
        keeps_alive=keeps_alive and bool(body.timeout),
    )
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    if keeps_alive and (body.wait or body.timeout):
        actor.session.keep_alive.expect_command()
    if not body.wait:
        return OneCommand(command=Command.of((await actor.run(request)).record))
    # The follower is admitted first, since a refusal must mean that nothing has started.
    on_end = output.admit_follower(call, actor.session.record.sandbox_id)
    try:
        follower = CommandFollower(call, await actor.run(request), body.pinfold_reader, keeps_alive)
        return follower.stream_run(logs=body.logs, on_end=on_end)
    except BaseException:
        on_end()
        raise


@routes.add("GET", SESSION + "/cmd", reads(Scope.USER), Commands)
async def list_commands(call: Call, session_id: str, limit: int | None = None) -> Response:
    """List all kept commands, newest first, even of a stopped session. `limit` has no effect."""
    return Commands(commands=Command.each(call.commands(session_id)))


@routes.add("GET", COMMAND, reads(Scope.USER), OneCommand)
async def get_command(
    call: Call,
    session_id: str,
    command_id: str,
    wait: bool = False,
    keep_alive: KeepAlive = False,
    reader: ReaderName = None,
    received: Cursor = 0,
    done: bool = False,
) -> Response:
    """Get a command, even of a stopped session.

    `wait=true` waits for its exit, and `keepAlive` then acts as `pinfoldKeepAlive` does. A named
    `reader` confirms that it has `received` the output up to a cursor, or that it is `done`.
    """
    command = call.command(session_id, command_id)
    if wait:
        command = await call.awake_command(session_id, command_id)
    if reader:
        command.spool.holds.confirm(reader, min(received, command.spool.cursor), done=done)
    if wait:
        await CommandFollower(call, command, None, keep_alive).wait_for_exit()
    return OneCommand(command=Command.of(command.record))


@routes.add("GET", COMMAND + "/logs", reads(Scope.USER), streams=_OUTPUT)
async def command_logs(
    call: Call,
    session_id: str,
    command_id: str,
    cursor: Cursor = 0,
    follow: bool = True,
    daemons: output.Daemons = "replay",
    reader: ReaderName = None,
    keep_alive: KeepAlive = False,
) -> Response:
    """Replay a command's output from `cursor` and follow it, even in a stopped session.

    `follow=false` stops at what there is. Of what is printed after the command's exit, `daemons`
    may `skip` it, `replay` what there is, or `follow` it. `reader` and `keepAlive` act as
    `pinfoldReader` and `pinfoldKeepAlive` do when a command is started.
    """
    command = call.command(session_id, command_id)
    if follow:
        command = await call.awake_command(session_id, command_id, daemons=daemons == "follow")
    follower = CommandFollower(call, command, reader, keep_alive and follow)
    return follower.stream_logs(cursor, follow=follow, daemons=daemons)


@routes.add("POST", COMMAND + "/kill", acts(Scope.USER, "command.kill"), OneCommand)
async def kill_command(
    call: Call, session_id: str, command_id: str, body: KillBody | None = None
) -> Response:
    """Send a signal to a command."""
    body = body or KillBody()
    if not call.plane.sessions.get(call.project, session_id).pausable:
        call.running(session_id)
    command = await call.awake_command(session_id, command_id, daemons=True)
    call.running(command.record.session_id).signal(command, body.signal, body.scope)
    return OneCommand(command=Command.of(command.record))


@routes.add("POST", COMMAND + "/stdin", acts(Scope.USER, "stdin.write"), Written)
async def write_stdin(call: Call, session_id: str, command_id: str, body: StdinBody) -> Response:
    """Write to a command's stdin. Bytes that it has already received are skipped.

    If the pipe stays full for 20 seconds, the answer is 504 with `error.bytesWritten`.
    """
    command = await call.awake_command(session_id, command_id)
    data = _decode(body.data or "")
    total = await command.write_stdin(data, offset=body.offset, close=body.close)
    return Written(command=Command.of(command.record), bytes_written=total)


@routes.add(
    "POST", COMMAND_EXTRAS + "/stdin", acts(Scope.USER, "stdin.write"), Taken, uploads=[BYTES]
)
async def write_stdin_bytes(
    call: Call, session_id: str, command_id: str, offset: Cursor | None = None, close: bool = False
) -> Response:
    """Write the raw body, at most 1 MiB, to a command's stdin, as the route for base64 does."""
    command = await call.awake_command(session_id, command_id)
    data = b"".join([chunk async for chunk in call.upload(MAX_RAW_STDIN_BYTES)])
    return Taken(bytes_written=await command.write_stdin(data, offset=offset, close=close))


@routes.add("POST", COMMAND_EXTRAS + "/resize", acts(Scope.USER, "terminal.resize"), OneCommand)
async def resize_terminal(call: Call, session_id: str, command_id: str, body: SizeBody) -> Response:
    """Set the size of the terminal of a command that was started with `pty`."""
    command = await call.awake_command(session_id, command_id)
    if command.record.terminal:
        call.plane.terminals.of(command, follow=True).resize(TerminalSize(body.cols, body.rows))
    return OneCommand(command=Command.of(command.record))
