"""A channel is the host's handle on one process or TCP connection inside a session."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable

from pinfold.host.guest import wire
from pinfold.host.guest.wire import Frame, Kind, ProtocolError, Stage
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.machine.execution import Exit, Output, Stream, TerminalSize

# The window may be exceeded by events without output, and by the last event with output.
_MOST_UNACKNOWLEDGED = wire.OUTPUT_WINDOW + 1024
_LONGEST_RUN_MS = 1 << 48
_GATHERED_BYTES = wire.OUTPUT_WINDOW * 2 // 3
"""The rest of the window lets the process go on printing while these bytes are stored."""
_GATHER_S = 0.002


class StartError(Exception):
    """The guest could not start the process or make the connection."""

    def __init__(self, stage: Stage, errno: int) -> None:
        super().__init__(stage, errno)
        self.stage = stage
        self.errno = errno


class InputClosedError(InvalidRequestError):
    """A command's stdin is closed, or was never attached."""

    default_code = "command_stdin_unavailable"


class Channel:
    """Carries input to one process or connection, and its events back, in order.

    The guest holds back output until events are acknowledged. One task may receive while another
    writes, and cancelling either loses nothing. Whoever opened the channel must release it.
    """

    def __init__(self, number: int, send: Callable[[Frame], None], resume_at: int | None) -> None:
        self.number = number
        self._send = send
        self._events_changed = asyncio.Event()
        self._input_changed = asyncio.Event()
        self._lost: PinfoldError | None = None
        self._released = False

        self._events: list[Output | Exit] = []
        self._expected = self._acknowledged = resume_at or 0
        self._may_skip = resume_at is not None
        self._started = bool(resume_at)
        self._finished = False
        self._failure: StartError | None = None
        self._attached = resume_at is not None
        self.lingers = False
        """Whether the process has exited while its daemons may still print."""
        self.was_last = False
        """Whether the process's exit left the sandbox without any process."""

        self.input_sent = 0
        self._input_received = self._input_consumed = 0
        self._input_known = resume_at is None
        self._input_closed = False

    async def wait_started(self) -> None:
        await self._until(self._events_changed, lambda: self._started or self._finished)
        if self._failure:
            raise self._failure

    async def wait_finished(self) -> None:
        """Wait until the channel's last event has arrived, or the channel is released."""
        await self._until(self._events_changed, lambda: self._finished or self._released)

    async def receive(self) -> list[Output | Exit]:
        """Wait for an event, and return all that have arrived. An empty list is the end.

        An Exit is the last of its batch. Output can follow it only if `lingers` is set. After an
        attach the Exit is repeated, unless later output was acknowledged.
        """
        await self._until(self._events_changed, lambda: bool(self._events) or self._finished)
        events, self._events = self._events, []
        if self.lingers:
            end = next(
                (n + 1 for n, each in enumerate(events) if isinstance(each, Exit)), len(events)
            )
            events, self._events = events[:end], events[end:]
        return events

    async def gather(self) -> None:
        """Wait a moment for events to fill most of the window, unless the process has exited."""

        def is_enough() -> bool:
            has_ended = self._finished or self.lingers or self._lost is not None
            return has_ended or self._expected - self._acknowledged >= _GATHERED_BYTES

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_S):
                await self._until(self._events_changed, is_enough)

    def acknowledge(self, end: int) -> None:
        self._acknowledged = end
        self._request(Kind.ACK, end)

    async def events(self) -> AsyncGenerator[Output | Exit]:
        """Yield every event up to the Exit, acknowledging each batch once it is taken."""
        while events := await self.receive():
            for event in events:
                yield event
            if isinstance(event, Exit):
                return
            self.acknowledge(event.end)

    async def write(self, data: bytes, *, offset: int | None = None) -> None:
        """Send input as the window allows. With `offset`, bytes already sent are skipped."""
        await self._until(self._input_changed, lambda: self._input_known)
        start = self.input_sent if offset is None else offset
        if start > self.input_sent:
            raise InvalidRequestError(
                f"offset: {start} is past the {self.input_sent} bytes of stdin received so far."
            )
        while self.input_sent < start + len(data):
            await self._until(
                self._input_changed, lambda: self._input_closed or self._input_room() > 0
            )
            if self._input_closed:
                raise InputClosedError("The command's stdin is closed, or was never attached.")
            done = self.input_sent - start
            piece = memoryview(data)[done : done + self._input_room()]
            self._request(Kind.INPUT, self.input_sent, piece)
            self.input_sent += len(piece)

    async def flush(self) -> None:
        """Wait until the guest has all the input, so that it no longer depends on this server."""
        await self._until(
            self._input_changed,
            lambda: self._input_closed or self._input_received == self.input_sent,
        )
        if self._input_received < self.input_sent:
            raise InputClosedError("The command's stdin is closed, or was never attached.")

    async def drain(self) -> None:
        """Wait until the process or socket has taken all the input, or can take no more."""
        await self._until(
            self._input_changed,
            lambda: self._input_closed or self._input_consumed == self.input_sent,
        )

    def end_input(self) -> None:
        self._request(Kind.END_INPUT)

    def resize(self, size: TerminalSize) -> None:
        self._request(Kind.RESIZE, 0, wire.RESIZE_REQUEST.pack(*size))

    def release(self) -> None:
        """Free the channel, and kill its process if it still runs. It is safe to call twice.

        The daemons of a process that has exited live on, and their output is discarded from now on.
        """
        self._request(Kind.RELEASE)
        self._released = self._input_closed = self._input_known = True
        self._events_changed.set()
        self._input_changed.set()

    def deliver(self, frame: Frame) -> None:
        """Take a frame from the guest. Only `Guest` calls this."""
        if frame.kind == Kind.INPUT_STATE:
            self._take_input_state(*wire.unpack(wire.INPUT_STATE, frame.payload))
            self._input_changed.set()
        else:
            self._take_event(frame)
            self._events_changed.set()

    def lose(self, error: PinfoldError) -> None:
        """Note that the guest is gone. Events that had arrived can still be received."""
        self._lost = error
        self._events_changed.set()
        self._input_changed.set()

    def _take_input_state(self, received: int, consumed: int, closed: int) -> None:
        if not self._input_known:
            self._input_known = True
            self.input_sent = received
        if not consumed <= received <= self.input_sent:
            raise ProtocolError("an account of input that was never sent")
        self._input_received, self._input_consumed = received, consumed
        self._input_closed = bool(closed)

    def _take_event(self, frame: Frame) -> None:
        if self._may_skip and frame.offset > self._expected:
            self._expected = self._acknowledged = frame.offset
            self._started = True
        self._may_skip = False
        opens = frame.kind in (Kind.STARTED, Kind.FAILED)
        if frame.offset != self._expected or self._finished or opens == self._started:
            raise ProtocolError("an event out of order")
        self._expected += wire.HEADER.size + len(frame.payload)
        if self._expected - self._acknowledged > _MOST_UNACKNOWLEDGED:
            raise ProtocolError("output past the window")

        if frame.kind in (Kind.STDOUT, Kind.STDERR):
            stream = Stream.STDOUT if frame.kind == Kind.STDOUT else Stream.STDERR
            self._events.append(Output(stream, frame.payload, self._expected))
        elif frame.kind == Kind.STARTED:
            self._started = True
        elif frame.kind == Kind.FAILED:
            stage, errno = wire.unpack(wire.FAILURE, frame.payload)
            if stage > max(Stage) or errno > 4095:
                raise ProtocolError("an unknown failure")
            self._failure = StartError(Stage(stage), errno)
            self._finished = True
        elif frame.kind == Kind.EXITED and not self.lingers:
            code, cause, flags, duration_ms = wire.unpack(wire.EXIT_STATUS, frame.payload)
            if code > 255 or cause >= len(wire.EXIT_CAUSES) or duration_ms > _LONGEST_RUN_MS:
                raise ProtocolError("an impossible exit")
            self.lingers = bool(flags & wire.ExitFlag.LINGERS)
            self._events.append(Exit(code, wire.EXIT_CAUSES[cause], duration_ms, self.lingers))
            self.was_last = bool(flags & wire.ExitFlag.LAST)
            self._finished = not self.lingers
        elif frame.kind == Kind.ENDED and (self.lingers or self._attached):
            self._finished = True
        else:
            raise ProtocolError(f"a frame of kind {frame.kind}")

    def _input_room(self) -> int:
        return wire.INPUT_WINDOW - (self.input_sent - self._input_consumed)

    def _request(self, kind: Kind, offset: int = 0, payload: wire.Payload = b"") -> None:
        if not self._released:
            self._send(Frame(kind, self.number, offset, payload))

    async def _until(self, changed: asyncio.Event, ready: Callable[[], bool]) -> None:
        while not ready():
            if self._lost:
                raise self._lost.with_traceback(None)
            changed.clear()
            await changed.wait()
