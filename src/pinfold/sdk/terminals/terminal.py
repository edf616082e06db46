"""Starts and finds the terminals of a sandbox, and reads from and types into one."""

import base64
import functools
import math
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Final, Self, final

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.protocol.screens import MAX_COLS, MAX_ROWS
from pinfold.model.units import KIB
from pinfold.sdk.commands.command import AsyncCommand
from pinfold.sdk.commands.launch import command_body
from pinfold.sdk.commands.results import CommandInterruptedError
from pinfold.sdk.records import CommandInfo, Record, Wire, parse
from pinfold.sdk.session import SESSION, SESSION_EXTRAS, SandboxPart
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.facade import Facade, iterated_as, method, mirrored, waited, waited_as
from pinfold.sdk.values import Duration, Json, StrPath, milliseconds, present, seconds, segment

if TYPE_CHECKING:
    from pinfold.sdk.terminals.websocket import Attachment

_TERMINALS = f"{SESSION_EXTRAS}/terminals"
_WRITE_BYTES = 64 * KIB
_LONGEST_WAIT_SECONDS = 1.0
"""The longest single wait for output, since a cancelled wait holds its thread until it ends."""


@dataclass(frozen=True, kw_only=True)
class TerminalInfo(Record):
    """Describes a terminal, as the server knows it."""

    name: str | None
    command: CommandInfo
    size: Annotated[tuple[int, int], Wire("", lambda raw: (raw["cols"], raw["rows"]))]
    """Its columns and rows."""
    clients: int
    """How many clients are attached."""
    last_output_at: datetime | None


def checked_size(cols: int, rows: int) -> tuple[int, int]:
    if not (0 < cols <= MAX_COLS and 0 < rows <= MAX_ROWS):
        raise InvalidRequestError(
            f"A terminal has 1 to {MAX_COLS} columns and 1 to {MAX_ROWS} rows, not {cols}x{rows}."
        )
    return cols, rows


@final
class AsyncTerminal:
    """A terminal runs an interactive program. It lives on the server, with or without this handle.

    As a context manager, it is closed when the block ends.
    """

    def __init__(self, api: Api, raw: Json, *, is_new: bool = False) -> None:
        self._api = api
        self._info = parse(TerminalInfo, raw)
        self._is_new = is_new
        self._attachment: Attachment | None = None

    @property
    def _session_id(self) -> str:
        return segment(self._info.command.session_id)

    @property
    def _path(self) -> str:
        return f"{_TERMINALS.format(session=self._session_id)}/{segment(self.id)}"

    def __repr__(self) -> str:
        return f"<AsyncTerminal {self._info.name or self.id}>"

    @property
    def id(self) -> str:
        """The terminal's id, which is also the id of its command."""
        return self._info.command.id

    @property
    def info(self) -> TerminalInfo:
        """The terminal's description, as of the last answer from the server."""
        return self._info

    async def refresh(self) -> TerminalInfo:
        """Fetch `info` again."""
        return await self._update_info(Call("GET", self._path))

    async def attach(self, *, size: tuple[int, int] | None = None) -> None:
        """Attach to the terminal as a client, with a `size` of your own if you give one.

        `read` then gives bytes that draw the screen as it is, and the output from there on. The
        first time for a terminal that this handle started, it gives all of the output instead.
        """
        from pinfold.sdk.terminals.websocket import Attachment

        await self.detach()
        cursor, self._is_new = 0 if self._is_new else None, False
        self._attachment = attachment = Attachment(
            self._api.client, self._session_id, self.id, size and checked_size(*size), cursor
        )
        try:
            await self._api.backend.offload(attachment.await_connection)
        except BaseException:
            await self.detach()
            raise

    async def detach(self) -> None:
        """Detach from the terminal, and leave its program running."""
        attachment, self._attachment = self._attachment, None
        if attachment:
            with self._api.backend.shielded():
                await self._api.backend.offload(attachment.close)

    async def read(self, *, timeout: Duration | None = None) -> bytes:
        """Read the next output, or `b""` at its end. Raises `TimeoutError` if none comes in time.

        This attaches if need be. A broken connection is reopened, and loses no output.
        """
        if self._attachment is None:
            await self.attach()
        attachment = self._attachment
        assert attachment
        attachment.reconnect_after_pause()
        deadline = time.monotonic() + (math.inf if timeout is None else seconds(timeout, "timeout"))
        while (data := attachment.take()) is None:
            if (left := min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS)) <= 0:
                raise TimeoutError(f"Terminal {self.id} printed nothing.")
            await self._api.backend.offload(functools.partial(attachment.await_output, left))
        return data

    async def write(self, data: bytes | str) -> None:
        """Type `data` into the terminal. Enter is `"\\r"`, and Ctrl-C is `"\\x03"`."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), _WRITE_BYTES):
            piece, attachment = data[start : start + _WRITE_BYTES], self._attachment
            # A client with a size is interactive. Its socket is faster, and identifies who typed.
            if attachment and attachment.size:
                sent = await self._api.backend.offload(functools.partial(attachment.send, piece))
                if sent:
                    continue
            path = f"{SESSION.format(session=self._session_id)}/cmd/{segment(self.id)}/stdin"
            body = {"data": base64.b64encode(piece).decode()}
            await self._api.json(Call("POST", path, body=body))

    async def resize(self, cols: int, rows: int) -> None:
        """Resize the terminal. If this handle attached with a size, change only that client's."""
        size, attachment = checked_size(cols, rows), self._attachment
        if attachment and attachment.size:
            await self._api.backend.offload(functools.partial(attachment.resize, size))
        else:
            body = {"cols": cols, "rows": rows}
            await self._update_info(
                Call("POST", f"{self._path}/resize", body=body, idempotent=True)
            )

    async def screen(self) -> str:
        """Return the text on the screen, one line for each row, without trailing blanks."""
        return str((await self._api.json(Call("GET", f"{self._path}/screen")))["text"])

    async def wait(self, *, timeout: Duration | None = None) -> int:
        """Wait for the exit code. After `timeout`, raise `TimeoutError`; the program runs on.

        Raises `CommandInterruptedError` if the session's end cut the program short.
        """
        try:
            code = await AsyncCommand(self._api, self._info.command.raw).wait(timeout=timeout)
        except CommandInterruptedError:
            with suppress(NotFoundError):  # The sandbox may have been deleted.
                await self.refresh()
            raise
        await self.refresh()
        return code

    async def close(self) -> None:
        """Hang up, as closing a window does, and wait. What still runs 5 s later is killed."""
        await self.detach()
        await self._update_info(Call("DELETE", self._path, idempotent=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._api.backend.shielded():
            await self.close()

    async def _update_info(self, call: Call) -> TerminalInfo:
        self._info = parse(TerminalInfo, (await self._api.json(call))["terminal"])
        return self._info


@final
class Terminal(Facade[AsyncTerminal]):
    """A terminal runs an interactive program. It lives on the server, with or without this handle.

    As a context manager, it is closed when the block ends.
    """

    id: Final[str] = mirrored(AsyncTerminal.id)
    info: Final[TerminalInfo] = mirrored(AsyncTerminal.info)

    refresh = method(waited(AsyncTerminal.refresh))
    attach = method(waited(AsyncTerminal.attach))
    detach = method(waited(AsyncTerminal.detach))
    read = method(waited(AsyncTerminal.read))
    write = method(waited(AsyncTerminal.write))
    resize = method(waited(AsyncTerminal.resize))
    screen = method(waited(AsyncTerminal.screen))
    wait = method(waited(AsyncTerminal.wait))
    close = method(waited(AsyncTerminal.close))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncTerminals(SandboxPart):
    """`sandbox.terminals` starts programs in terminals, and finds those that are running."""

    async def start(
        self,
        argv: Sequence[str] | None = None,
        *,
        shell: bool = False,
        name: str | None = None,
        size: tuple[int, int] = (80, 24),
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        keep_alive: Duration | None = None,
    ) -> AsyncTerminal:
        """Start a program, or else the user's login shell, in a terminal of `(cols, rows)`.

        If the user has a running terminal of that `name`, this raises `ConflictError`. With
        `keep_alive`, the session lasts until the terminal has gone that long with no output and no
        client.
        """
        cols, rows = checked_size(*size)
        program = ["sh"] if argv is None else argv
        body = {
            **command_body(program, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout),
            **present(name=name, cols=cols, rows=rows, user=self._link.user),
            **present(keepAlive=milliseconds(keep_alive, "keep_alive")),
        }
        if argv is None:
            del body["command"]
        answer = await self._link.json(Call("POST", _TERMINALS, body=body))
        return AsyncTerminal(self._link.api, answer["terminal"], is_new=True)

    async def list(self) -> AsyncGenerator[AsyncTerminal, None]:
        """List the running terminals, newest first. This does not resume the sandbox."""
        await self._link.refresh()
        answer = await self._link.api.json(self._link.in_session(Call("GET", _TERMINALS)))
        for raw in answer["terminals"]:
            if self._link.user in (None, raw["command"].get("user")):
                yield AsyncTerminal(self._link.api, raw)

    async def get(self, name_or_id: str) -> AsyncTerminal:
        """Find this user's running terminal by name, or any terminal in the session by id."""
        # Names are looked up for each user, so that nobody's terminal can pose as another's.
        named = [each async for each in self.list() if each.info.name == name_or_id]
        if mine := [each for each in named if each.info.raw["own"] or self._link.user]:
            return mine[0]
        try:
            call = self._link.in_session(Call("GET", f"{_TERMINALS}/{segment(name_or_id)}"))
            return AsyncTerminal(self._link.api, (await self._link.api.json(call))["terminal"])
        except NotFoundError:
            raise NotFoundError(
                f"Sandbox {self._link.name} has no terminal {name_or_id!r}."
            ) from None


class Terminals(Facade[AsyncTerminals]):
    """`sandbox.terminals` starts programs in terminals, and finds those that are running."""

    start = method(waited_as(Terminal, AsyncTerminals.start))
    list = method(iterated_as(Terminal, AsyncTerminals.list))
    get = method(waited_as(Terminal, AsyncTerminals.get))
