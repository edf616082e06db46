"""The link is the one socket to a guest, which all of its channels share."""

import asyncio
import contextlib
import dataclasses
import errno
import os
import secrets
import socket
import stat
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import cast

from pinfold.host.guest import GUEST_PROGRAM, wire
from pinfold.host.guest.channel import Channel, StartError
from pinfold.host.guest.uploads import Uploads
from pinfold.host.guest.wire import Frame, Kind, ProtocolError, SpawnFlag, Stage
from pinfold.model.errors import (
    CapacityError,
    ExecutableNotFoundError,
    InvalidRequestError,
    PinfoldError,
    SandboxStoppedError,
    TooLargeError,
    UnavailableError,
)
from pinfold.model.machine.execution import (
    ROOT,
    EtcFiles,
    FileEntry,
    Program,
    SignalTarget,
    UserQuota,
)

ANSWER_TIMEOUT_S = 30
MAX_CHANNELS_OF_USER = 64
FRAMES_PER_TURN = 64
"""The frames to handle before yielding to the event loop. One read can hold hundreds."""
_MOST_UNSENT_BYTES = 256 << 20
_TERMINATOR = (1 << 64) - 1
"""The channel for stopping a version 1 guest. It is fixed, so a restarted server can find it."""


def new_channel_number() -> int:
    """Pick a channel's number at random, so that a restarted server needs no counter."""
    return secrets.randbits(64) or 1


class Guest(asyncio.BufferedProtocol):
    """Holds the connection to a session's PID 1, and starts the session's processes through it."""

    def __init__(self, when_lost: str) -> None:
        self._when_lost = when_lost
        loop = asyncio.get_running_loop()
        self._culled: asyncio.Queue[int | None] = asyncio.Queue()
        self.closed: asyncio.Future[str] = loop.create_future()
        """A future that resolves when the link ends, with the reason."""
        self.survivors: frozenset[int] = frozenset()
        """The channels that an earlier connection left. Attach to each, or `forget` it."""
        self.version = wire.VERSION
        self.terminating = False
        self.uploads = Uploads(self.signal)
        self.latest_quotas: dict[int, UserQuota] = {}
        """Each user's current limits, by quota number. Every spawn sets its user's limits, so
        without this a request prepared before a change would restore the old limits."""
        self._transport: asyncio.Transport
        self._decoder = wire.FrameDecoder()
        self._channels: dict[int, Channel] = {}
        self._quotas: dict[int, int] = {}
        """For each channel that runs under a user's quota, that quota's number."""
        self._commands: set[int] = set()
        """The channels that are neither applets nor connections."""
        self._latest: Channel | None = None
        """The process that was started last, whose exit reports whether any process is left."""
        self._terminated = asyncio.Event()
        self._answers: dict[int, asyncio.Future[Frame | None]] = {Kind.HELLO: loop.create_future()}
        """The answer that is awaited of each kind. It is None if the link closes first."""

    @classmethod
    async def connect(
        cls, connection: socket.socket, *, when_lost: str = "its first process exited"
    ) -> "Guest":
        """Take over a connected socket, and wait for the guest's HELLO frame."""
        guest = cls(when_lost)
        await asyncio.get_running_loop().create_unix_connection(lambda: guest, sock=connection)
        try:
            hello = await guest._answer(Kind.HELLO)
            known = wire.OLDEST_VERSION <= hello.offset <= wire.VERSION
            if not known or len(hello.payload) % wire.CHANNEL_ID.size:
                raise UnavailableError(f"The guest speaks version {hello.offset}, not ours.")
        except BaseException:
            guest.close()
            raise
        guest.version = hello.offset
        guest.uploads.can_pause = guest.version > 1
        found = frozenset(each for (each,) in wire.CHANNEL_ID.iter_unpack(hello.payload))
        guest.survivors = found - {_TERMINATOR}
        if _TERMINATOR in found:
            guest.attach(_TERMINATOR, 0)
        return guest

    def bind(self, hostname: str) -> None:
        """Name the session, in /etc too. Until then the guest runs its applets and nothing else.

        The guest takes requests in order, so nothing needs to wait for this one.
        """
        if self.closed.done():
            raise UnavailableError(f"The sandbox cannot be reached: {self.closed.result()}.")
        self._send(Frame(Kind.BIND, payload=wire.strings([hostname])))

    async def prepare(self, user: str, cwd: str, etc: EtcFiles) -> bool:
        """Have the guest fit its files to the session, and say whether it has a bundle of CAs.

        The writing goes on after this returns, and later requests wait for it.
        """
        self._answers[Kind.PREPARED] = asyncio.get_running_loop().create_future()
        self._send(Frame(Kind.PREPARE, payload=wire.preparation(user, cwd, etc)))
        return not (await self._answer(Kind.PREPARED)).offset

    def run(self, number: int, program: Program) -> Coroutine[None, None, Channel]:
        """Start a command that outlives this connection. The result must be awaited.

        The request is sent by the call itself, so the caller can work while the guest forks.
        """
        return self._spawn(number, program, SpawnFlag.DURABLE)

    async def run_applet(self, program: Program) -> Channel:
        return await self._spawn(new_channel_number(), program, SpawnFlag.APPLET)

    async def dial(self, port: int) -> Channel:
        """Connect to a port on the sandbox's loopback. An Exit means the peer stopped sending."""
        try:
            return await _started(self._open(Frame(Kind.DIAL, new_channel_number(), port)))
        except StartError as failure:
            raise UnavailableError(
                f"Port {port} in the sandbox: {os.strerror(failure.errno)}.", code="port_closed"
            ) from None

    def attach(self, number: int, offset: int) -> Channel:
        """Reopen the channel of one of the `survivors`, with its events from `offset` on."""
        channel = self._channels[number] = Channel(number, self._send, offset)
        self._commands.add(number)
        self._send(Frame(Kind.ATTACH, number, offset))
        if self.closed.done():
            channel.lose(session_ended())
        return channel

    def forget(self, number: int) -> None:
        self._send(Frame(Kind.RELEASE, number))

    def signal(self, number: int, signal: int, scope: SignalTarget) -> None:
        payload = wire.SIGNAL_REQUEST.pack(signal, wire.SIGNAL_SCOPES.index(scope))
        self._send(Frame(Kind.SIGNAL, number, 0, payload))

    async def culled(self) -> AsyncIterator[int]:
        """Yield the channel of each finished command whose daemons are killed at the pid limit.

        It ends when the link closes. At most one report is queued, so a guest cannot pile them up.
        """
        while (number := await self._culled.get()) is not None:
            yield number

    async def terminate(self, grace_ms: int) -> None:
        """Ask every process to exit, as guest/terminate.c describes. This never raises.

        It returns once no process is left and every command's last events have arrived, or when
        the grace has passed or the guest is gone. Unacknowledged output delays the return.
        """
        self.terminating = True
        if grace_ms <= 0 or self.closed.done():
            return
        with contextlib.suppress(PinfoldError, TimeoutError, OSError):
            async with asyncio.timeout(grace_ms / 1000):
                if self.version == 1:
                    running = self._channels.get(_TERMINATOR)
                    await (running or await self._run_terminator(grace_ms)).wait_finished()
                elif not (self._latest and self._latest.was_last):
                    self._terminated.clear()
                    self._send(Frame(Kind.TERMINATE, 0, grace_ms))
                    await self._terminated.wait()
                for channel in [c for n, c in self._channels.items() if n in self._commands]:
                    await channel.wait_finished()

    async def close_between_drafts(self) -> None:
        """Pause uploads, then close the link, so that no snapshot keeps their temporary files."""
        async with self.uploads.paused():
            self.close()

    def close(self, reason: str = "the link was closed") -> None:
        if self.closed.done():
            return
        self.closed.set_result(reason)
        self._transport.abort()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)
        for channel in self._channels.values():
            channel.lose(session_ended())
        self._channels.clear()
        self._commands.clear()
        self._culled.put_nowait(None)
        self._terminated.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(self._when_lost)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._decoder.space()

    def buffer_updated(self, nbytes: int) -> None:
        if self._dispatch_some(frames := self._decoder.advance(nbytes)):
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._catch_up, frames)

    def _catch_up(self, frames: Iterator[Frame]) -> None:
        if self._dispatch_some(frames):
            asyncio.get_running_loop().call_soon(self._catch_up, frames)
        elif not self._transport.is_closing():
            self._transport.resume_reading()

    def _dispatch_some(self, frames: Iterator[Frame]) -> bool:
        """Handle up to FRAMES_PER_TURN frames, and say whether there may be more."""
        try:
            for _ in range(FRAMES_PER_TURN):
                if self.closed.done() or (frame := next(frames, None)) is None:
                    return False
                self._dispatch(frame)
        except ProtocolError as error:
            self.close(f"its first process sent {error}")
        return not self.closed.done()

    def _dispatch(self, frame: Frame) -> None:
        if frame.kind in (Kind.HELLO, Kind.PREPARED):
            answer = self._answers.get(frame.kind)
            if answer is None or answer.done():
                raise ProtocolError("an answer to no question")
            answer.set_result(frame)
        elif frame.kind == Kind.CULLED:
            if self._culled.empty():
                self._culled.put_nowait(frame.channel)
        elif frame.kind == Kind.TERMINATED:
            self._terminated.set()
        # Frames for a released channel may still be on their way.
        elif channel := self._channels.get(frame.channel):
            channel.deliver(frame)
            if channel.lingers:
                self._quotas.pop(frame.channel, None)  # The guest limits lingering channels.

    def _send(self, frame: Frame) -> None:
        if frame.kind == Kind.RELEASE:
            self._channels.pop(frame.channel, None)
            self._quotas.pop(frame.channel, None)
            self._commands.discard(frame.channel)
        if self.closed.done() or self._transport.is_closing():
            return
        # Some versions of asyncio never finish writing an empty piece, and spin.
        self._transport.writelines(filter(None, (frame.header(), frame.payload)))
        if self._transport.get_write_buffer_size() > _MOST_UNSENT_BYTES:
            self.close("its first process stopped reading")

    async def _answer(self, kind: Kind) -> Frame:
        answer = self._answers[kind]
        timer = answer.get_loop().call_later(ANSWER_TIMEOUT_S, self.close, "it does not answer")
        try:
            frame = None if self.closed.done() and not answer.done() else await answer
        finally:
            timer.cancel()
        if frame is None:
            raise UnavailableError(f"The sandbox cannot be reached: {self.closed.result()}.")
        return frame

    async def _run_terminator(self, grace_ms: int) -> Channel:
        """Upload and run the current guest to end all processes, which version 1 cannot do."""
        content = GUEST_PROGRAM.read_bytes()
        # No snapshot holds /dev, and only root can write there.
        entry = FileEntry("dev/pinfold-terminate", stat.S_IFREG | 0o700, len(content))
        unpack = Program(["pinfold-guest", "unpack", "/", "0"], ROOT, "/", {}, stdin=True)
        upload = await self.run_applet(unpack)
        try:
            await upload.write(wire.upload_entry(entry) + content + wire.END_OF_UPLOAD)
            await upload.wait_finished()
        finally:
            upload.release()
        argv = [f"/{entry.name}", "terminate", str(grace_ms)]
        return await self.run(_TERMINATOR, Program(argv, ROOT, "/", {"PINFOLD_GUEST": "1"}))

    def _spawn(
        self, number: int, program: Program, flags: SpawnFlag
    ) -> Coroutine[None, None, Channel]:
        """Check the user's limits and send the request with no await, so that no spawn races it."""
        if (asked := program.identity.quota) and (latest := self.latest_quotas.get(asked.number)):
            identity = dataclasses.replace(program.identity, quota=latest)
            program = dataclasses.replace(program, identity=identity)
        request = wire.spawn_request(program, flags)
        if len(request) > wire.MAX_REQUEST_BYTES:
            raise _explain(StartError(Stage.EXEC, errno.E2BIG), program)
        # The administrator's file call that changes a user's limits must not wait for that user.
        is_theirs = program.identity.confined or flags != SpawnFlag.APPLET
        quota = program.identity.quota if is_theirs else None
        if quota and [*self._quotas.values()].count(quota.number) >= MAX_CHANNELS_OF_USER:
            raise CapacityError(
                f"The user has {MAX_CHANNELS_OF_USER} commands and file calls open, which is "
                "the most. Wait for some to finish."
            )
        channel = self._latest = self._open(Frame(Kind.SPAWN, number, 0, request))
        if quota:
            self._quotas[number] = quota.number
        if flags == SpawnFlag.DURABLE:
            self._commands.add(number)
        return _spawned(channel, program)

    def _open(self, request: Frame) -> Channel:
        if self.closed.done():
            raise session_ended()
        if len(self._channels) >= wire.MAX_CHANNELS:
            raise CapacityError(
                f"The sandbox has {wire.MAX_CHANNELS} commands, file calls and connections open. "
                "Wait for some to finish."
            )
        channel = self._channels[request.channel] = Channel(request.channel, self._send, None)
        self._send(request)
        return channel


async def _started(channel: Channel) -> Channel:
    """Wait for a new channel to start, and release it if it does not."""
    try:
        async with asyncio.timeout(ANSWER_TIMEOUT_S):
            await channel.wait_started()
    except BaseException as error:
        channel.release()
        if isinstance(error, TimeoutError):
            raise StartError(Stage.RESOURCES, errno.ETIMEDOUT) from None
        raise
    return channel


async def _spawned(channel: Channel, program: Program) -> Channel:
    try:
        return await _started(channel)
    except StartError as failure:
        raise _explain(failure, program) from None


def session_ended() -> PinfoldError:
    return SandboxStoppedError("The session ended during this call.")


def _explain(failure: StartError, program: Program) -> PinfoldError:
    name, cause = program.argv[0], os.strerror(failure.errno)
    if failure.stage == Stage.USER:
        user = program.identity.user
        return InvalidRequestError(f"The sandbox has no usable user {user!r}: {cause}.")
    if failure.stage == Stage.DIRECTORY:
        return InvalidRequestError(f"cwd: cannot enter {program.cwd!r}: {cause}.")
    if failure.stage != Stage.EXEC or failure.errno in (errno.ENOMEM, errno.EAGAIN):
        return CapacityError(f"The sandbox could not start {name!r}: {cause}. Try again.")
    if failure.errno == errno.E2BIG:
        return TooLargeError(
            "args and env: too long for Linux, which allows 128 KiB for each and about 2 MiB in "
            "all. Pass the data as a file or on stdin."
        )
    if failure.errno in (errno.ENOENT, errno.ENOTDIR):
        advice = "Use sh -c for a command line" if " " in name else "Check its name and PATH"
        return ExecutableNotFoundError(f"{name!r}: no such program in the sandbox. {advice}.")
    return InvalidRequestError(f"{name!r} cannot be run: {cause}.", code="executable_not_runnable")
