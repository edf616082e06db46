"""Starting commands, and following, feeding and signalling them."""

import base64
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field
from starlette.responses import Response

from pinfold.control.commands.actor import CommandRequest
from pinfold.model import frames
from pinfold.model.errors import InvalidRequestError
from pinfold.model.execution import SignalScope, TerminalSize
from pinfold.model.screens import MAX_COLS, MAX_ROWS
from pinfold.model.units import DAY_MS, KIB, MIB
from pinfold.server import fields, output, present, shapes
from pinfold.server.call import Call, CallContext
from pinfold.server.present import answer, described
from pinfold.server.routes import BYTES, SESSION, SESSION_EXTRAS, binary_body
from pinfold.server.streaming import NDJSON

router = APIRouter(tags=["commands"])

MAX_STDIN_BYTES = 512 * KIB
MAX_RAW_STDIN_BYTES = MIB

COMMAND = SESSION + "/cmd/{command_id}"
One = described("OneCommand", command=shapes.Command)
Many = described("Commands", commands=list[shapes.Command])
Written = described("StdinWritten", command=shapes.Command, bytes_written=int)
Taken = described("StdinTaken", bytes_written=int)
Cursor = Annotated[int, Field(ge=0, le=2**63)]
Reader = Annotated[str | None, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
KeepAlive = Annotated[bool, Query(alias="keepAlive")]
_STREAMS: dict[int | str, Any] = {200: {"content": {NDJSON: {}, frames.CONTENT_TYPE: {}}}}


class SizeBody(fields.Body):
    cols: Annotated[int, Field(ge=1, le=MAX_COLS, strict=True)]
    rows: Annotated[int, Field(ge=1, le=MAX_ROWS, strict=True)]


class RunBody(fields.Body):
    command: fields.Path
    args: list[fields.Text] | None = None
    cwd: fields.Text | None = None
    env: fields.Environment | None = None
    sudo: bool = False
    user: fields.Identifier | None = None
    idempotency_key: Annotated[str, Field(pattern=r"^[ -~]{1,128}$")] | None = None
    timeout: Annotated[int, Field(ge=1, le=3650 * DAY_MS, strict=True)] | None = None
    attach_stdin: bool = False
    pty: SizeBody | None = None
    wait: bool = False
    logs: bool = False
    pinfold_reader: Reader = None
    pinfold_keep_alive: bool = False


class KillBody(fields.Body):
    signal: Annotated[int, Field(ge=0, le=64, strict=True)] = 15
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
    data: str | None = None
    offset: fields.Offset | None = None
    close: bool = False


def _follower(call: CallContext, reader: str | None, keep_alive: bool) -> output.Follower:
    return output.Follower(reader, keep_alive and output.may_keep_alive(call))


@router.post(SESSION + "/cmd", response_model=One, responses=_STREAMS)
async def run_command(call: Call, session_id: str, body: RunBody) -> Response:
    follower = _follower(call, body.pinfold_reader, body.pinfold_keep_alive)
    request = CommandRequest(
        argv=[body.command, *(body.args or ())],
        cwd=body.cwd,
        env=body.env or {},
        stdin=body.attach_stdin,
        terminal=TerminalSize(body.pty.cols, body.pty.rows) if body.pty else None,
        timeout_ms=body.timeout,
        key=body.idempotency_key,
        keeps_alive=follower.keeps_alive and bool(body.timeout),
    )
    actor = await call.actor(session_id, user=body.user, sudo=body.sudo)
    if follower.keeps_alive and (body.wait or body.timeout):
        actor.session.keep_alive_briefly()
    if not body.wait:
        return answer(command=present.command((await actor.run(request)).record))
    # First, since a refusal must mean that nothing has started.
    on_end = output.admit_follower(call, actor.session.record.sandbox_id)
    try:
        command = await actor.run(request)
        return output.waited(call, command, follower, logs=body.logs, on_end=on_end)
    except BaseException:
        on_end()
        raise


@router.get(SESSION + "/cmd", response_model=Many)
async def list_commands(call: Call, session_id: str, limit: int | None = None) -> Response:
    """All that are kept, newest first, in one page. The SDK sends `limit` with every list."""
    found = call.commands(session_id)
    return answer(commands=[present.command(each) for each in found])


@router.get(COMMAND, response_model=One)
async def get_command(
    call: Call,
    session_id: str,
    command_id: str,
    wait: bool = False,
    keep_alive: KeepAlive = False,
    reader: Reader = None,
    received: Cursor = 0,
    done: bool = False,
) -> Response:
    command = call.command(session_id, command_id)
    if reader:
        command.spool.holds.confirm(reader, min(received, command.spool.cursor), done=done)
    if wait:
        await output.wait_for_exit(call, command, _follower(call, None, keep_alive))
    return answer(command=present.command(command.record))


@router.get(COMMAND + "/logs", response_class=Response, responses=_STREAMS)
async def command_logs(
    call: Call,
    session_id: str,
    command_id: str,
    cursor: Cursor = 0,
    follow: bool = True,
    daemons: output.Daemons = "replay",
    reader: Reader = None,
    keep_alive: KeepAlive = False,
) -> Response:
    command = call.command(session_id, command_id)
    follower = _follower(call, reader, keep_alive and follow)
    return output.logs(call, command, follower, cursor=cursor, follow=follow, daemons=daemons)


@router.post(COMMAND + "/kill", response_model=One)
async def kill_command(
    call: Call, session_id: str, command_id: str, body: KillBody | None = None
) -> Response:
    body, session = body or KillBody(), call.running(session_id)
    command = call.command(session_id, command_id)
    session.signal(command, body.signal, body.scope)
    return answer(command=present.command(command.record))


@router.post(COMMAND + "/stdin", response_model=Written)
async def write_stdin(call: Call, session_id: str, command_id: str, body: StdinBody) -> Response:
    command = call.command(session_id, command_id)
    data = _decode(body.data or "")
    total = await command.write_stdin(data, offset=body.offset, close=body.close)
    return answer(command=present.command(command.record), bytesWritten=total)


@router.post(SESSION_EXTRAS + "/cmd/{command_id}/stdin", response_model=Taken, **binary_body(BYTES))
async def write_stdin_bytes(
    call: Call, session_id: str, command_id: str, offset: Cursor | None = None, close: bool = False
) -> Response:
    command = call.command(session_id, command_id)
    data = b"".join([chunk async for chunk in call.upload(MAX_RAW_STDIN_BYTES)])
    return answer(bytesWritten=await command.write_stdin(data, offset=offset, close=close))


@router.post(SESSION_EXTRAS + "/cmd/{command_id}/resize", response_model=One)
async def resize_terminal(call: Call, session_id: str, command_id: str, body: SizeBody) -> Response:
    command = call.command(session_id, command_id)
    if command.record.terminal:
        call.plane.terminals.of(command, follow=True).resize(TerminalSize(body.cols, body.rows))
    return answer(command=present.command(command.record))
