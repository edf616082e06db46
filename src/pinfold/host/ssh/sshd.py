"""An sshd serves one connection on its stdin and stdout, which the server relays and never stores.

Releasing the channel of a process that still runs kills all that it ever started, such as an
editor's server or tmux. So sshd outlives the link as a command does, and is always let exit first.
"""

import asyncio
import contextlib
import secrets
import signal
from collections.abc import AsyncIterator

from pinfold.host.guest.channel import Channel
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import Guest
from pinfold.host.ssh.layer import PLACE
from pinfold.host.ssh.login import Login
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.machine.execution import ROOT, Exit, Stream

_MARK, _RANDOM_BITS = 0x5353, 48
"""The mark is the top of an sshd's channel number, by which the next server knows it."""
_GREETING_S = 60
_STALL_S = 120
"""sshd always reads its input. While a write waits, nobody would see the client leave."""
_EXIT_S = 5
_KEPT_COMPLAINT_BYTES = 500


class Sshd:
    """Carries one connection's bytes. One task may read while another writes."""

    def __init__(self, guest: Guest, channel: Channel) -> None:
        self._guest = guest
        self._channel = channel
        self._unread = self._complaint = b""
        self._taken = 0
        self._exit: Exit | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def serving(cls, guest: Guest, login: Login) -> AsyncIterator["Sshd"]:
        """Start sshd, wait for its greeting, and hang up after the block."""
        number = _MARK << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)
        # Every user can read the number off a cgroup. One who knew the whole name could read this
        # login's variables.
        directory = f"{PLACE}/{_prefix_of(number)}{secrets.token_hex(16)}"
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(_remove, guest, directory)
            await Files(guest, ROOT).unpack("/", login.files(directory))
            sshd = cls(guest, await guest.run(number, login.program(directory)))
            stack.push_async_callback(sshd._hang_up)
            await sshd._await_greeting()
            yield sshd

    async def read(self) -> bytes:
        """Return the next bytes, or b"" once sshd has exited. Each call lets it send more."""
        while not (self._unread or self._exit):
            await self._receive()
        data, self._unread = self._unread, b""
        return data

    async def write(self, data: bytes) -> None:
        """Send bytes. Raises TimeoutError if sshd has stopped reading."""
        async with asyncio.timeout(_STALL_S):
            await self._channel.write(data)

    async def _receive(self) -> None:
        if self._taken:
            self._channel.acknowledge(self._taken)
            self._taken = 0
        pieces = []
        for event in await self._channel.receive() or [Exit(0, None, 0)]:
            if isinstance(event, Exit):
                self._exit = event
                continue
            self._taken = event.end
            if event.stream == Stream.STDOUT:
                pieces.append(event.data)
            else:
                self._complaint = (self._complaint + event.data)[-_KEPT_COMPLAINT_BYTES:]
        self._unread = b"".join(pieces)

    async def _await_greeting(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_S):
                self._unread = await self.read()
        if not self._unread:
            ending = self._exit and (self._exit.cause or f"exit code {self._exit.code}")
            cause = self._complaint.decode(errors="replace").strip() or ending or "no answer"
            raise InvalidRequestError(
                f"OpenSSH did not start in the sandbox ({cause}). Stop it, then try again.",
                code="ssh_failed",
            )

    async def _hang_up(self) -> None:
        """End sshd's input, at which it hangs up its terminals and exits. Failing that, kill it."""
        self._channel.end_input()
        if not await self._has_exited():
            self._guest.signal(self._channel.number, signal.SIGKILL, "group")
            await self._has_exited()
        self._channel.release()

    async def _has_exited(self) -> bool:
        with contextlib.suppress(TimeoutError, PinfoldError):
            async with asyncio.timeout(_EXIT_S):
                while await self.read():
                    pass
        return self._exit is not None


def is_sshd(number: int) -> bool:
    return number >> _RANDOM_BITS == _MARK


async def end_survivor(guest: Guest, number: int) -> None:
    """End an sshd whose connection was cut when the last server exited."""
    await Sshd(guest, guest.attach(number, 0))._hang_up()
    with contextlib.suppress(PinfoldError):
        for entry in await Files(guest, ROOT).entries(PLACE):
            if entry.name.startswith(_prefix_of(number)):
                await _remove(guest, f"{PLACE}/{entry.name}")


def _prefix_of(number: int) -> str:
    return f"login-{number:x}-"


async def _remove(guest: Guest, directory: str) -> None:
    with contextlib.suppress(PinfoldError):  # The session may have ended.
        await Files(guest, ROOT).remove(directory, recursive=True)
