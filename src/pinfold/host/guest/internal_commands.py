"""The server runs some commands in a session for itself, and keeps no record of them."""

from dataclasses import dataclass

from pinfold.host.guest.link import Guest, new_channel_number
from pinfold.model.machine.execution import Exit, Program, Stream

_KEPT_BYTES = 16384


@dataclass(frozen=True, slots=True)
class Outcome:
    """Records how an internal command exited, with the last 16 KiB of each stream."""

    exit: Exit
    stdout: str
    stderr: str


async def run_internal_command(guest: Guest, program: Program) -> Outcome:
    kept = dict.fromkeys(Stream, b"")
    channel = await guest.run(new_channel_number(), program)
    try:
        async for event in channel.events():
            if not isinstance(event, Exit):
                kept[event.stream] = (kept[event.stream] + event.data)[-_KEPT_BYTES:]
    finally:
        channel.release()
    assert isinstance(event, Exit)
    return Outcome(event, *(kept[stream].decode(errors="replace") for stream in Stream))
