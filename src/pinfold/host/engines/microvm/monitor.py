"""This module speaks QEMU's monitor protocol (QMP). QEMU is trusted no more than the guest."""

import asyncio
import contextlib
import json
import secrets
from typing import Any

from pinfold.host.guest.channel import Channel
from pinfold.model.errors import PinfoldError, UnavailableError
from pinfold.model.machine.execution import Exit, Stream

_MAX_LINE_BYTES = 256 << 10
_KEPT_COMPLAINT_BYTES = 500
_CONSOLE_PATIENCE_S = 10
_PANIC = "Kernel panic - not syncing: "


class Monitor:
    """Sends QMP commands over QEMU's standard streams, and watches for the microVM's end."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._answers: dict[str, asyncio.Future[dict[str, Any]]] = {}
        self._turn = asyncio.Lock()
        self._stopped = asyncio.Event()
        self._guest_ended = asyncio.Event()
        self._fault: str | None = None
        """Why the microVM ended, if that was not its kernel's doing."""
        self._reading = asyncio.create_task(self._read())
        self._explaining = asyncio.create_task(self._explain_stops())

    async def call(self, command: str, **arguments: object) -> Any:
        key = secrets.token_hex(4)
        answer = self._answers[key] = asyncio.get_running_loop().create_future()
        try:
            request = {"execute": command, "arguments": arguments, "id": key}
            # If QEMU has exited, `_read` returns the reason.
            with contextlib.suppress(PinfoldError):
                async with self._turn:
                    await self._channel.write(json.dumps(request).encode() + b"\n")
            either: list[asyncio.Future[Any]] = [answer, self._reading]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._answers[key]
        if not answer.done():
            raise UnavailableError(f"The virtual machine failed: {self._why_unread()}.")
        if "return" not in answer.result():
            raise UnavailableError(f"QEMU refused {command}: {tidy(str(answer.result()))}.")
        return answer.result()["return"]

    async def ended(self) -> str:
        """Wait until the microVM stops running, and return the reason."""
        waiting = asyncio.create_task(self._guest_ended.wait())
        try:
            await asyncio.wait([waiting, self._reading], return_when=asyncio.FIRST_COMPLETED)
        finally:
            waiting.cancel()
        if self._reading.done():
            return self._why_unread()
        if self._fault:
            return self._fault
        console = ""
        with contextlib.suppress(PinfoldError, TimeoutError):
            async with asyncio.timeout(_CONSOLE_PATIENCE_S):
                console = str(await self.call("ringbuf-read", device="console", size=16384))
        lines = console.splitlines()
        causes = [line for line in lines if line.startswith("pinfold-guest: ")]
        causes += [line.partition(_PANIC)[2] for line in lines if _PANIC in line]
        return f"its kernel panicked ({tidy(causes[0])})" if causes else "it shut itself down"

    def close(self) -> None:
        """Stop reading. QEMU keeps running."""
        self._reading.cancel()
        self._explaining.cancel()

    def _why_unread(self) -> str:
        return "it is being stopped" if self._reading.cancelled() else self._reading.result()

    async def _explain_stops(self) -> None:
        """Tell a fault of KVM's from a pause, which an earlier server may have asked for.

        QEMU announces both with the same event.
        """
        with contextlib.suppress(PinfoldError):
            while await self._stopped.wait():
                self._stopped.clear()
                state = await self.call("query-status")
                if isinstance(state, dict) and state.get("status") == "internal-error":
                    self._fault = "KVM could not run it. The host's `dmesg` may say why"
                    self._guest_ended.set()

    async def _read(self) -> str:
        partial = complaint = b""
        with contextlib.suppress(PinfoldError):
            async for event in self._channel.events():
                if isinstance(event, Exit):
                    said = tidy(complaint.decode(errors="replace"))
                    return f"QEMU ended ({event.cause or said or f'exit code {event.code}'})"
                if event.stream == Stream.STDERR:
                    complaint = (complaint + event.data)[-_KEPT_COMPLAINT_BYTES:]
                    continue
                *lines, partial = (partial + event.data).split(b"\n")
                if len(partial) > _MAX_LINE_BYTES:
                    return "QEMU sent nonsense"
                for line in lines:
                    self._take(line)
                    await asyncio.sleep(0)  # A flood must not hold up the server.
        return "QEMU's container ended"

    def _take(self, line: bytes) -> None:
        # A restarted server may come in halfway through a line.
        with contextlib.suppress(
            ValueError, AttributeError, LookupError, TypeError, RecursionError
        ):
            message = json.loads(line)
            event = message.get("event")
            if event == "BLOCK_IO_ERROR" and message["data"]["action"] == "stop":
                self._fault = (
                    f"the host could not write its disk ({tidy(str(message['data']['reason']))}). "
                    "Make room on the server, or give the sandbox a larger disk"
                )
                self._guest_ended.set()
            elif event == "SHUTDOWN":
                self._guest_ended.set()
            elif event == "STOP":
                self._stopped.set()
            if (answer := self._answers.get(message.get("id"))) and not answer.done():
                answer.set_result(message)


def tidy(text: str) -> str:
    """Make something that QEMU said fit for a message."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_KEPT_COMPLAINT_BYTES]
