"""This module starts a QEMU in its container, saves its state, and finds it again."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pinfold.host.cancellation import first_of
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.contract import Tmpfs
from pinfold.host.engines.microvm import qemu
from pinfold.host.engines.microvm.control import ControlPort
from pinfold.host.engines.microvm.jail import (
    AS_QEMU,
    connect,
    program,
    qemu_program,
    run_tool,
    wait_for_socket,
)
from pinfold.host.engines.microvm.monitor import Monitor, tidy
from pinfold.host.engines.microvm.toolchain import MAX_DRIVES
from pinfold.host.guest.channel import Channel
from pinfold.model.errors import PinfoldError, UnavailableError
from pinfold.model.machine.execution import ROOT
from pinfold.model.units import MIB

T = TypeVar("T")

BOOT_TIMEOUT_S = 300
_RESTORE_TIMEOUT_S = 60
_QEMU_CHANNEL = 1
_VIRTIOFSD_CHANNELS = range(2, 2 + MAX_DRIVES)
_POLL_S = 0.002
_PAUSE_PATIENCE_S = 1
# The template's memory is a file of its own, which each clone maps rather than reads.
_WITHOUT_MEMORY = [{"capability": "x-ignore-shared", "state": True}]
_WITH_MEMORY = [{"capability": "x-ignore-shared", "state": False}]
_UNTHROTTLED = {"max-bandwidth": 1 << 40}


@dataclass(slots=True)
class QemuProcess:
    """Holds a running QEMU, with the connections to its monitor and to the kernel inside."""

    jail: Container
    monitor: Monitor
    control: ControlPort
    daemons: Sequence[Channel]
    """The virtiofsd of each drive."""
    _unpausing: asyncio.Task[None] | None = None

    @staticmethod
    async def start(
        jail: Container,
        hardware: qemu.Hardware,
        start: qemu.Start,
        *,
        drives: int = 0,
        diskless: bool = False,
        name: str = "",
    ) -> "QemuProcess":
        """Start QEMU, and wait until the microVM's PID 1 answers. The caller must call `close`."""
        is_saved = start in ("restored", "resumed")
        timeout_s = _RESTORE_TIMEOUT_S if start == "restored" else BOOT_TIMEOUT_S
        with contextlib.ExitStack() as undo:
            async with answering_within(timeout_s):
                if drives and name:
                    await _make_own_memory(jail, hardware, from_dump=is_saved)
                daemons = [await _serve_drive(jail, number) for number in range(drives)]
                command = qemu.qemu_command(
                    hardware, start, drives=drives, diskless=diskless, name=name
                )
                process = qemu_program(command, pausable=bool(name))
                channel = await jail.guest.run(_QEMU_CHANNEL, process)
                undo.callback((monitor := Monitor(channel)).close)
                await monitor.call("qmp_capabilities")
                undo.callback((control := ControlPort(await connect(jail, "control"))).close)
                if is_saved:
                    if start == "restored" or drives:
                        await monitor.call("migrate-set-capabilities", capabilities=_WITHOUT_MEMORY)
                    await monitor.call("migrate-incoming", uri=f"file:{qemu.SAVED_STATE}")
                    await _migration(monitor)
                    await monitor.call("cont")
                await _unless(control.ask("ping"), monitor.ended())
            undo.pop_all()
        return QemuProcess(jail, monitor, control, daemons)

    @staticmethod
    async def adopt(jail: Container) -> "QemuProcess":
        guest = jail.guest
        if _QEMU_CHANNEL not in guest.survivors:
            raise UnavailableError("QEMU is gone.")
        control = ControlPort(await connect(jail, "control"))
        daemons = [guest.attach(n, 0) for n in _VIRTIOFSD_CHANNELS if n in guest.survivors]
        return QemuProcess(jail, Monitor(guest.attach(_QEMU_CHANNEL, 0)), control, daemons)

    async def within(self, seconds: float, work: Awaitable[T]) -> T:
        """Await `work`. Raise UnavailableError if the microVM fails or the time passes first."""
        async with answering_within(seconds):
            return await _unless(work, self.monitor.ended())

    @contextlib.asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Ask QEMU to stop the processors and finish the disks' requests, until the block ends.

        A slow or hostile QEMU is not waited for, so the caller must freeze the jail as well. One
        that is only slow still takes both commands, in order.
        """

        async def go_on() -> None:
            with contextlib.suppress(UnavailableError):
                await self.unpause()

        self._stop_unpausing()
        try:
            with contextlib.suppress(UnavailableError):
                await self.within(_PAUSE_PATIENCE_S, self.monitor.call("stop"))
            yield
        finally:
            self._unpausing = asyncio.create_task(go_on())

    async def unpause(self) -> None:
        """Let the microVM run if it is paused, and give it the time, as its clock stood still."""
        await self.monitor.call("cont")
        await self.control.ask("ping", time.time_ns())

    async def save(self) -> None:
        """Stop the microVM, and save its state as a template."""
        async with answering_within(BOOT_TIMEOUT_S):
            await self.monitor.call("stop")
            await self.monitor.call("migrate-set-capabilities", capabilities=_WITHOUT_MEMORY)
            await self.monitor.call("migrate", uri=f"file:{qemu.SAVED_STATE}")
            await _migration(self.monitor)

    async def name(self) -> str:
        answer = await self.monitor.call("query-name")
        return str(answer.get("name", "")) if isinstance(answer, dict) else ""

    async def send_state(self, address: str) -> None:
        """Stop the microVM, and have QEMU start to send its state to an abstract Unix address.

        The memory is left out if it is `qemu.OWN_MEMORY`.
        """
        self._stop_unpausing()
        await self.monitor.call("stop")
        capabilities = _WITHOUT_MEMORY if self.daemons else _WITH_MEMORY
        await self.monitor.call("migrate-set-capabilities", capabilities=capabilities)
        await self.monitor.call("migrate-set-parameters", **_UNTHROTTLED)
        target = {"transport": "socket", "type": "unix", "path": address, "abstract": True}
        await self.monitor.call("migrate", channels=[{"channel-type": "main", "addr": target}])

    async def why_unsent(self) -> str | None:
        """Wait until QEMU has stopped sending its state, and return the reason if it failed."""
        return await _migration_failure(self.monitor)

    async def abandon_migration(self) -> None:
        """End any sending of the state, during which QEMU would refuse to run the microVM."""
        if await self.monitor.call("query-migrate"):
            await self.monitor.call("migrate_cancel")
            await self.why_unsent()

    async def failure(self) -> str:
        """Wait until QEMU or a virtiofsd has ended, and return the reason."""
        return await first_of(self.monitor.ended(), *map(_virtiofsd_end, self.daemons))

    def close(self) -> None:
        """Disconnect. QEMU keeps running for as long as its container does."""
        self._stop_unpausing()
        self.monitor.close()
        self.control.close()

    def _stop_unpausing(self) -> None:
        if self._unpausing:
            self._unpausing.cancel()


@contextlib.asynccontextmanager
async def answering_within(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise UnavailableError(f"The virtual machine did not answer in {seconds:.0f} s.") from None


async def _unless(work: Awaitable[T], failure: Awaitable[str]) -> T:
    async def fail() -> T:
        raise UnavailableError(f"The virtual machine failed: {await failure}.")

    return await first_of(work, fail())


async def _migration(monitor: Monitor) -> None:
    if why := await _migration_failure(monitor):
        raise UnavailableError(f"QEMU could not save or restore the machine: {why}.")


async def _migration_failure(monitor: Monitor) -> str | None:
    while True:
        answer = await monitor.call("query-migrate")
        if not isinstance(answer, dict):
            return "it sent nonsense"
        if (status := answer.get("status")) == "completed":
            return None
        if status in ("failed", "cancelled"):
            return tidy(str(answer.get("error-desc", status)))
        await asyncio.sleep(_POLL_S)


async def _make_own_memory(jail: Container, hardware: qemu.Hardware, *, from_dump: bool) -> None:
    await jail.mount(Tmpfs(os.path.dirname(qemu.OWN_MEMORY), hardware.memory_mib * MIB))
    if from_dump:
        await run_tool(jail, ["cp", f"{qemu.SAVED}/memory", qemu.OWN_MEMORY], AS_QEMU)


async def _serve_drive(jail: Container, number: int) -> Channel:
    daemon = program(qemu.virtiofsd_command(number), ROOT)
    channel = await jail.guest.run(_VIRTIOFSD_CHANNELS[number], daemon)
    await _unless(wait_for_socket(jail, qemu.drive_name(number)), _virtiofsd_end(channel))
    return channel


async def _virtiofsd_end(channel: Channel) -> str:
    with contextlib.suppress(PinfoldError):
        async for _ in channel.events():
            pass
    return "virtiofsd, which serves its drives, ended"
