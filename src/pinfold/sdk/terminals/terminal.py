"""One terminal in a sandbox."""

import base64
import functools
import math
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Self, final

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.screens import MAX_COLS, MAX_ROWS
from pinfold.model.units import KIB
from pinfold.sdk.commands.command import AsyncCommand
from pinfold.sdk.commands.results import CommandInterruptedError
from pinfold.sdk.records import CommandInfo, Record, Wire, parse
from pinfold.sdk.session import SESSION, SESSION_EXTRAS
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.facade import Facade, method, waited
from pinfold.sdk.values import Duration, Json, seconds, segment

if TYPE_CHECKING:
    from pinfold.sdk.terminals.websocket import Attachment

_WRITE_BYTES = 64 * KIB
_LONGEST_WAIT_SECONDS = 1.0
"""A wait that was cancelled holds its thread for this long."""


@dataclass(frozen=True, kw_only=True)
class TerminalInfo(Record):
    name: str | None
    command: CommandInfo
    size: Annotated[tuple[int, int], Wire("", lambda raw: (raw["cols"], raw["rows"]))]
    """Columns and rows."""
    clients: int
    """How many are attached."""
    last_output_at: datetime | None


def checked_size(cols: int, rows: int) -> tuple[int, int]:
    if not (0 < cols <= MAX_COLS and 0 < rows <= MAX_ROWS):
        raise InvalidRequestError(
            f"A terminal has 1 to {MAX_COLS} columns and 1 to {MAX_ROWS} rows, not {cols}x{rows}."
        )
    return cols, rows


@final
class AsyncTerminal:
    """A program with a terminal. It lives on the server, with or without this handle.

    As a context manager, it is closed when the block ends.
    """

    def __init__(self, api: Api, raw: Json, *, is_new: bool = False) -> None:
        self._api = api
        self._info = parse(TerminalInfo, raw)
        session = segment(self._info.command.session_id)
        self._session_path = SESSION.format(session=session)
        self._path = f"{SESSION_EXTRAS.format(session=session)}/terminals/{segment(self.id)}"
        self._is_new = is_new
        self._attachment: Attachment | None = None

    def __repr__(self) -> str:
        return f"<AsyncTerminal {self._info.name or self.id}>"

    @property
    def id(self) -> str:
        """Also the id of its command."""
        return self._info.command.id

    @property
    def info(self) -> TerminalInfo:
        """As of the last answer from the server."""
        return self._info

    async def refresh(self) -> TerminalInfo:
        return await self._learn(Call("GET", self._path))

    async def attach(self, *, size: tuple[int, int] | None = None) -> None:
        """Become one of its clients, with a `size` of your own if you give one.

        `read` then gives bytes that draw the screen as it is, and the output from there on. The
        first time for a terminal that this handle started, it gives all of the output instead.
        """
        from pinfold.sdk.terminals.websocket import Attachment

        await self.detach()
        cursor, self._is_new = 0 if self._is_new else None, False
        self._attachment = attachment = Attachment(
            self._api.client, self._session_path, self.id, size and checked_size(*size), cursor
        )
        try:
            await self._api.backend.offload(attachment.await_connection)
        except BaseException:
            await self.detach()
            raise

    async def detach(self) -> None:
        """Stop being a client, and leave it running."""
        attachment, self._attachment = self._attachment, None
        if attachment:
            with self._api.backend.shielded():
                await self._api.backend.offload(attachment.close)

    async def read(self, *, timeout: Duration | None = None) -> bytes:
        """The next output, and `b""` at its end. Raises `TimeoutError` if none comes in time.

        This attaches if need be. A broken connection is mended, and loses no output.
        """
        if self._attachment is None:
            await self.attach()
        attachment = self._attachment
        assert attachment
        deadline = time.monotonic() + (math.inf if timeout is None else seconds(timeout, "timeout"))
        while (data := attachment.take()) is None:
            if (left := min(deadline - time.monotonic(), _LONGEST_WAIT_SECONDS)) <= 0:
                raise TimeoutError(f"Terminal {self.id} printed nothing.")
            await self._api.backend.offload(functools.partial(attachment.await_output, left))
        return data

    async def write(self, data: bytes | str) -> None:
        """Type it. Enter is `"\\r"`, and Ctrl-C is `"\\x03"`."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), _WRITE_BYTES):
            piece, attachment = data[start : start + _WRITE_BYTES], self._attachment
            # A client with a size is a person's: it needs speed, and to be known as the typist.
            if attachment and attachment.size:
                sent = await self._api.backend.offload(functools.partial(attachment.send, piece))
                if sent:
                    continue
            path = f"{self._session_path}/cmd/{segment(self.id)}/stdin"
            body = {"data": base64.b64encode(piece).decode()}
            await self._api.json(Call("POST", path, body=body))

    async def resize(self, cols: int, rows: int) -> None:
        size, attachment = checked_size(cols, rows), self._attachment
        if attachment and attachment.size:
            await self._api.backend.offload(functools.partial(attachment.resize, size))
        else:
            body = {"cols": cols, "rows": rows}
            await self._learn(Call("POST", f"{self._path}/resize", body=body, idempotent=True))

    async def screen(self) -> str:
        """The text that it shows now, a line to a row, without blanks at the ends."""
        return str((await self._api.json(Call("GET", f"{self._path}/screen")))["text"])

    async def wait(self, *, timeout: Duration | None = None) -> int:
        """Wait for the exit code. After `timeout`, raise `TimeoutError` and leave it running.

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
        await self._learn(Call("DELETE", self._path, idempotent=True))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with self._api.backend.shielded():
            await self.close()

    async def _learn(self, call: Call) -> TerminalInfo:
        self._info = parse(TerminalInfo, (await self._api.json(call))["terminal"])
        return self._info


@final
class Terminal(Facade[AsyncTerminal]):
    """A program with a terminal. It lives on the server, with or without this handle.

    As a context manager, it is closed when the block ends.
    """

    @property
    def id(self) -> str:
        """Also the id of its command."""
        return self._inner.id

    @property
    def info(self) -> TerminalInfo:
        """As of the last answer from the server."""
        return self._inner.info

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
