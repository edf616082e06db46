"""A tunnel is a TCP connection to a port inside a sandbox, carried by a channel of its guest."""

from pinfold.host.guest.channel import Channel
from pinfold.model.machine.execution import Exit, Output


class Tunnel:
    """Carries TCP to a sandbox's port. One task may read while another writes. Cancels are safe."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._taken = 0
        self._ended = False

    async def read(self) -> bytes:
        """Return the next bytes, or b"" at the end. Each call lets the peer send more."""
        if self._ended:
            return b""
        if self._taken:
            self._channel.acknowledge(self._taken)
        events = await self._channel.receive()
        self._ended = isinstance(events[-1], Exit)
        outputs = [event for event in events if isinstance(event, Output)]
        self._taken = outputs[-1].end if outputs else 0
        return b"".join(output.data for output in outputs)

    async def write(self, data: bytes) -> None:
        await self._channel.write(data)

    async def end_writing(self) -> None:
        """Half-close once the peer's socket has every byte, so that closing loses nothing."""
        await self._channel.drain()
        self._channel.end_input()

    def close(self) -> None:
        self._channel.release()
