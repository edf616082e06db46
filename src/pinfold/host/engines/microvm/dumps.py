"""This module writes a stopped microVM into a dump, and checks a dump before it is restored.

A dump has three files. `memory` is sparse and as long as the machine's memory, `state` is QEMU's
stream without that memory, and `makeup` says what the machine ran on.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from pathlib import Path

from pinfold.host.engines.contract import Attachment
from pinfold.host.engines.microvm.jail import machine_bytes
from pinfold.host.engines.microvm.makeup import Makeup
from pinfold.host.engines.microvm.migration import StreamError, split_stream
from pinfold.host.engines.microvm.process import QemuProcess
from pinfold.host.engines.microvm.qemu import SAVED
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.threads import in_thread
from pinfold.model.units import MIB

_MEMORY, _STATE, _MAKEUP = "memory", "state", "makeup"
_LEAST_BYTES_A_SECOND = 16 * MIB


async def write_dump(machine: QemuProcess, dump: Path, patience_s: float) -> None:
    """Save a machine, which is left stopped. Raise DumpError or UnavailableError if that fails."""
    name = await machine.within(patience_s, machine.name())
    try:
        makeup = Makeup.decode(name)
    except ValueError:
        raise DumpError("The virtual machine was not started as a pausable one.") from None
    try:
        # QEMU is not asked for this, since it bounds what the host keeps.
        size = machine_bytes(machine.jail)
        (dump / _MAKEUP).write_text(makeup.encode())
        with closing_fd(os.open(dump / _MEMORY, os.O_WRONLY | os.O_CREAT | os.O_EXCL)) as memory:
            seconds = patience_s + size / _LEAST_BYTES_A_SECOND
            state = await machine.within(seconds, _migrate(machine, memory, size))
        (dump / _STATE).write_bytes(state)
    except OSError as error:
        raise DumpError(f"The machine's memory could not be saved: {error.strerror}.") from None


def open_dump(dump: Path, makeup: Makeup, memory_bytes: int) -> Attachment:
    """Return a dump as QEMU's jail mounts it. Raise RestoreError unless it fits this makeup."""
    try:
        if what := makeup.difference(Makeup.decode((dump / _MAKEUP).read_text())):
            raise RestoreError(f"The machine was saved with another {what}.")
        if (dump / _MEMORY).stat().st_size != memory_bytes:
            raise ValueError
        dump.chmod(0o755)
        for name in (_MEMORY, _STATE):
            (dump / name).chmod(0o644)
    except (OSError, ValueError):
        raise RestoreError("The machine's saved memory is damaged.") from None
    return Attachment(dump, SAVED, read_only=True)


async def _migrate(machine: QemuProcess, memory: int, size: int) -> bytes:
    # An abstract address leaves nothing behind, and only the jail can reach one in its namespace.
    address = f"dump-{secrets.token_hex(8)}"
    namespace = os.open(f"/proc/{machine.jail.pid}/ns/net", os.O_RDONLY)
    with closing_fd(namespace), linux.visiting(namespace, "net"):
        listener = socket.socket(socket.AF_UNIX)
    with listener:
        listener.setblocking(False)
        listener.bind(f"\0{address}")
        listener.listen(1)
        await machine.send_state(address)
        stream, _ = await asyncio.get_running_loop().sock_accept(listener)
    try:
        with stream:
            state = await _split(stream, memory, size)
    except StreamError as error:
        said = await machine.why_unsent() or "no cause"
        raise DumpError(f"QEMU's saved state is faulty, as {error}. It says: {said}.") from None
    if said := await machine.why_unsent():
        raise DumpError(f"QEMU could not save the machine: {said}.")
    return state


async def _split(stream: socket.socket, memory: int, size: int) -> bytes:
    """Split the stream in a thread, which a cancellation ends by shutting the stream down."""
    stream.setblocking(True)
    splitting = asyncio.ensure_future(in_thread(split_stream, stream, memory, size))
    try:
        return await asyncio.shield(splitting)
    finally:
        with contextlib.suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)
        await asyncio.gather(splitting, return_exceptions=True)
