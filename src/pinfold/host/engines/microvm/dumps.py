"""This module writes a stopped microVM into a dump, and checks a dump before it is restored.

A dump has three files. `memory` is sparse and as long as the machine's memory, `state` is QEMU's
stream without that memory, and `makeup` says what the machine ran on.

A restored machine maps `memory` privately, and so shares with the others what it does not change.
One with drives takes a copy instead, since virtiofsd must see the machine's writes to its memory.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import stat
from collections.abc import Callable
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.cgroups import gauges
from pinfold.host.engines.microvm.holes import limit_holes
from pinfold.host.engines.microvm.jail import machine_bytes
from pinfold.host.engines.microvm.makeup import Makeup
from pinfold.host.engines.microvm.migration import (
    PAGE_BYTES,
    StreamError,
    read_stream,
    split_stream,
)
from pinfold.host.engines.microvm.monitor import tidy
from pinfold.host.engines.microvm.process import QemuProcess
from pinfold.host.engines.microvm.qemu import OWN_MEMORY
from pinfold.host.engines.microvm.sharing import MappedDump
from pinfold.host.engines.pausing import DumpError, RestoreError
from pinfold.host.linux import syscalls as linux
from pinfold.host.linux.files import closing_fd
from pinfold.host.threads import in_thread
from pinfold.model.units import MIB

_MEMORY, _STATE, _MAKEUP = "memory", "state", "makeup"
_LEAST_BYTES_A_SECOND = 16 * MIB
_EMPTY_CHUNK, _EMPTY_PAGE = bytes(MIB), bytes(PAGE_BYTES)


async def write_dump(machine: QemuProcess, dump: Path, patience_s: float) -> None:
    """Save a machine, which is left stopped. Raise DumpError or UnavailableError if that fails."""
    name = await machine.within(patience_s, machine.name())
    try:
        makeup = Makeup.decode(name.partition(".")[0])
    except ValueError:
        raise DumpError("The virtual machine was not started as a pausable one.") from None
    try:
        # QEMU is not asked for this, since it bounds what the host keeps.
        size = machine_bytes(machine.jail)
        (dump / _MAKEUP).write_text(makeup.encode())
        with closing_fd(os.open(dump / _MEMORY, os.O_WRONLY | os.O_CREAT, 0o600)) as memory:
            seconds = patience_s + size / _LEAST_BYTES_A_SECOND
            state = await machine.within(seconds, _save(machine, memory, size))
        (dump / _STATE).write_bytes(state)
    except OSError as error:
        raise DumpError(f"The machine's memory could not be saved: {error.strerror}.") from None


def open_dump(dump: Path, makeup: Makeup, memory_bytes: int) -> MappedDump:
    """Let QEMU read a dump. Raise RestoreError unless it fits this makeup."""
    try:
        if what := makeup.difference(Makeup.decode((dump / _MAKEUP).read_text())):
            raise RestoreError(f"The machine was saved with another {what}.")
        if (memory := (dump / _MEMORY).stat()).st_size != memory_bytes:
            raise ValueError
        dump.chmod(0o755)
        for name in (_MEMORY, _STATE):
            (dump / name).chmod(0o644)
    except (OSError, ValueError):
        raise RestoreError("The machine's saved memory is damaged.") from None
    return MappedDump(memory.st_dev, memory.st_ino, memory.st_blocks * 512)


async def _save(machine: QemuProcess, memory: int, size: int) -> bytes:
    """Write the machine's memory to the file `memory`, and return the rest of its state."""
    os.ftruncate(memory, size)
    if not machine.daemons:
        state = await _migrate(machine, lambda stream: split_stream(stream, memory, size))
        await in_thread(limit_holes, memory)
        return state
    state = await _migrate(machine, read_stream)
    if name := await in_thread(_deleted_file_of_a_drive, machine):
        raise DumpError(
            f"A process is using {name!r}, which was deleted from a drive and cannot be saved."
        )
    await in_thread(_copy_own_memory, machine, memory, size)
    return state


async def _migrate(machine: QemuProcess, read: Callable[[socket.socket], bytes]) -> bytes:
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
            state = await _read_in_thread(stream, read)
    except StreamError as error:
        cause = await machine.why_unsent() or "no cause"
        raise DumpError(f"QEMU's saved state is faulty, as {error}. It says: {cause}.") from None
    if failure := await machine.why_unsent():
        raise DumpError(f"QEMU could not save the machine: {failure}.")
    return state


async def _read_in_thread(stream: socket.socket, read: Callable[[socket.socket], bytes]) -> bytes:
    """Read the stream in a thread, which a cancellation ends by shutting the stream down."""
    stream.setblocking(True)
    reading = asyncio.ensure_future(in_thread(read, stream))
    try:
        return await asyncio.shield(reading)
    finally:
        with contextlib.suppress(OSError):
            stream.shutdown(socket.SHUT_RDWR)
        await uninterrupted(asyncio.gather(reading, return_exceptions=True))


def _deleted_file_of_a_drive(machine: QemuProcess) -> str | None:
    """Name a file that a virtiofsd has open and could not open again, as it goes by paths.

    Otherwise only the restore would fail, when the processes can no longer run on.
    """
    cgroups = machine.jail.cgroup.commands()
    for daemon in machine.daemons:
        for pid in gauges.members(cgroups[daemon.number]) if daemon.number in cgroups else ():
            drive = os.stat(f"/proc/{pid}/root").st_dev
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if (status := link.stat()).st_dev == drive and not status.st_nlink:
                        return tidy(link.readlink().name.removesuffix(" (deleted)"))
    return None


def _copy_own_memory(machine: QemuProcess, memory: int, size: int) -> None:
    """Copy the pages that are not all zeroes. QEMU may have put anything in the file's place."""
    path = f"/proc/{machine.jail.pid}/root{OWN_MEMORY}"
    with closing_fd(os.open(path, os.O_PATH | os.O_NOFOLLOW)) as found:
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise DumpError("QEMU has replaced the machine's memory.")
        source = os.open(f"/proc/self/fd/{found}", os.O_RDONLY | os.O_NONBLOCK)
    # Reading a hole of a tmpfs allocates nothing, unlike touching one in a mapping.
    with closing_fd(source), open(memory, "wb", closefd=False) as target:
        for start in range(0, size, MIB):
            if (chunk := os.pread(source, MIB, start)) == _EMPTY_CHUNK:
                continue
            for at in range(0, len(chunk), PAGE_BYTES):
                if (page := chunk[at : at + PAGE_BYTES]) != _EMPTY_PAGE:
                    target.seek(start + at)
                    target.write(page)
