"""This module controls a session that runs in a microVM, and ends it if the microVM fails."""

import asyncio
import contextlib
import errno
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path

from pinfold.host.cancellation import first_of, uninterrupted
from pinfold.host.engines.contract import Attachment, Bind, Tmpfs
from pinfold.host.engines.microvm.control import RequestFailedError
from pinfold.host.engines.microvm.disks import disk_size
from pinfold.host.engines.microvm.dumps import write_dump
from pinfold.host.engines.microvm.jail import connect, machine_bytes
from pinfold.host.engines.microvm.process import BOOT_TIMEOUT_S, QemuProcess
from pinfold.host.engines.microvm.qemu import most_cached_files
from pinfold.host.engines.microvm.sharing import MappedDump
from pinfold.host.engines.pausing import DumpError
from pinfold.host.guest.building import call_applet
from pinfold.host.guest.link import Guest
from pinfold.model.errors import InvalidRequestError, UnavailableError
from pinfold.model.machine.engines import Accelerator
from pinfold.model.machine.execution import Resources
from pinfold.model.units import MIB

log = logging.getLogger(__name__)

_PING_EVERY_S = 5


class VirtualMachine:
    """Implements `Instance` for a microVM. Nothing waits for its guest longer than `patience_s`."""

    guest: Guest

    def __init__(
        self, qemu: QemuProcess, accelerator: Accelerator | None, patience_s: float
    ) -> None:
        self.accelerator = accelerator
        self._qemu = qemu
        self._jail = qemu.jail
        self._patience_s = patience_s
        self._freeze_lock = asyncio.Lock()
        self._thawed_at = 0.0
        self._watching: asyncio.Task[None] | None = None
        self._last_request: str | None = "halt"
        """The request that `destroy` sends to flush the disk before the kill, if any."""
        self._killed = False
        self.when_gone: Callable[[], None] = lambda: None
        """Called once the microVM holds no more memory."""

    async def start(self, resources: Resources, *, for_build: bool = False) -> None:
        """Send the microVM its time, limits and random seed, and start the sandbox's guest."""
        control = self._qemu.control
        limits = resources.memory_mib * MIB, resources.processes, disk_size(resources)
        seed = secrets.token_hex(64)
        request = control.ask("start", time.time_ns(), *limits, seed, int(for_build))
        await self._qemu.within(BOOT_TIMEOUT_S, request)
        await self._qemu.within(self._patience_s, self._connect())

    async def carry_on(self, hostname: str, resources: Resources) -> None:
        """Give a restored microVM its own time, seed, limits and name. Then let its sandbox run."""
        limits = resources.memory_mib * MIB, resources.processes
        await self._ask("renew", time.time_ns(), *limits, secrets.token_hex(64), hostname)
        await self._qemu.within(self._patience_s, self._connect())
        await self._ask("thaw")

    async def resume(self) -> None:
        """Reconnect, and undo `frozen` or `dumped` in case the last server died in it.

        The server's start waits for this, so a `destroy` after a failure gets only the time left.
        """

        async def reconnect() -> None:
            await self._qemu.abandon_migration()
            await self._qemu.unpause()
            await self._qemu.control.ask("thaw")
            await self._connect()

        deadline = time.monotonic() + self._patience_s
        try:
            await self._qemu.within(self._patience_s, reconnect())
        except UnavailableError:
            self._patience_s = max(deadline - time.monotonic(), 0)
            raise

    async def mapped_dump(self) -> MappedDump | None:
        name = await self._qemu.within(self._patience_s, self._qemu.name())
        return MappedDump.named_in(name, machine_bytes(self._jail))

    async def _connect(self) -> None:
        self.guest = await self._new_link()
        self._watching = asyncio.create_task(self._watch())

    async def _new_link(self) -> Guest:
        with contextlib.ExitStack() as undo:
            stream = undo.enter_context(await connect(self._jail, "stream"))
            await self._qemu.control.link(stream)
            undo.pop_all()
        return await Guest.connect(stream, when_lost="QEMU ended")

    @property
    def pid(self) -> int:
        return self._jail.pid

    def bind(self, hostname: str, resources: Resources) -> None:
        """Set only the hostname. The size was fixed at boot, and root keeps every capability."""
        self.guest.bind(hostname)

    async def attach(self, attachments: Sequence[Attachment]) -> None:
        cached = most_cached_files()
        for number, each in enumerate(attachments):
            try:
                await self._ask("attach", number, int(each.read_only), cached, each.path)
            except RequestFailedError as error:
                if error.errno not in (errno.ELOOP, errno.ENOTDIR):
                    raise
                raise InvalidRequestError(
                    f"mounts: {each.path!r} leads through a symlink or a file. Pick another path."
                ) from None

    async def mount(self, mount: Bind | Tmpfs) -> None:
        if isinstance(mount, Bind):
            await call_applet(self.guest, "bind", mount.source, mount.target, mount.read_only)
        else:
            options = ",".join(map("=".join, mount.options.items()))
            await call_applet(self.guest, "tmpfs", mount.target, options)

    async def unmount(self, paths: Sequence[str]) -> None:
        await call_applet(self.guest, "unmount", *paths)

    @contextlib.asynccontextmanager
    async def frozen(self, *, flushed: bool = False) -> AsyncIterator[None]:
        """Pause the microVM and freeze its jail. With `flushed`, first have it flush its disk.

        Otherwise no flush is awaited, so that a slow guest cannot stall a drive's readers. The
        freeze holds each virtiofsd, and a QEMU that only pretends to pause.
        """
        disk = self._clean_disk() if flushed else contextlib.nullcontext()
        try:
            async with (
                self._freeze_lock,
                self.guest.uploads.paused(),
                disk,
                self._qemu.paused(),
                self._jail.cgroup.frozen(may_run_kvm=True),
            ):
                yield
        finally:
            self._thawed_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def dumped(self, dump: Path) -> AsyncIterator[None]:
        """Save the microVM, and keep it still with a clean disk. See `Pausing.dumped`."""
        async with self._freeze_lock:
            await self._stop_watching()
            try:
                async with contextlib.AsyncExitStack() as still:
                    try:
                        await self._save(dump)
                        await still.enter_async_context(self._jail.cgroup.frozen(may_run_kvm=True))
                    except UnavailableError as error:
                        raise DumpError(error.message) from None
                    yield
            finally:
                await uninterrupted(self._run_on())

    async def _save(self, dump: Path) -> None:
        await self.guest.close_between_drafts()
        # A port never closes, so only a new link makes the guest drop what was tied to the old one.
        (await self._qemu.within(self._patience_s, self._new_link())).close()
        await self._ask("hold")
        await write_dump(self._qemu, dump, self._patience_s)

    async def _run_on(self) -> None:
        """Resume after a dump. If that fails the link stays closed, as for any failed microVM."""
        if self._killed:
            return
        try:
            await self.resume()
        except UnavailableError as error:
            log.warning("a machine did not run on after it was saved: %s", error)

    def cpu_ms(self) -> int:
        return self._jail.cpu_ms()

    def memory_bytes(self) -> int:
        return self._jail.memory_bytes()

    def kill(self) -> None:
        self.guest.close()
        self._last_request, self._killed = None, True
        if self._watching:
            self._watching.cancel()
        self._jail.kill()

    async def destroy(self) -> None:
        """Kill the microVM. If it still answers, first have it flush its disk."""
        if hasattr(self, "guest"):
            await self.guest.close_between_drafts()
        await self._stop_watching()
        async with self._freeze_lock:
            verb, self._last_request = self._last_request, None
            if verb:
                try:
                    await self._ask(verb)
                except UnavailableError as error:
                    log.warning("a machine was ended before it had written its disk: %s", error)
            self._qemu.close()
            await self._jail.destroy()
            self.when_gone()

    async def leave(self) -> None:
        """Disconnect, and leave the microVM running for the next server to adopt."""
        await self._stop_watching()
        self._qemu.close()

    async def _ask(self, verb: str, *arguments: object) -> None:
        await self._qemu.within(self._patience_s, self._qemu.control.ask(verb, *arguments))

    @contextlib.asynccontextmanager
    async def _clean_disk(self) -> AsyncIterator[None]:
        try:
            await self._ask("freeze")
            yield
        finally:
            with contextlib.suppress(UnavailableError):
                await self._ask("thaw")

    async def _stop_watching(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])

    async def _watch(self) -> None:
        self.guest.close(await first_of(self._failure(), self._silence()))

    async def _failure(self) -> str:
        cause = await self._qemu.failure()
        # Without virtiofsd, a halt would wait for its drives for ever.
        self._last_request = "freeze"
        return cause

    async def _ping(self) -> None:
        """Raise TimeoutError if the kernel is silent, though nothing kept it frozen.

        Only a second try keeps freezes out, so that a slow kernel does not hold them up.
        """
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience_s):
                await self._qemu.control.ask("ping")
        except TimeoutError:
            if self._thawed_at < began and not self._freeze_lock.locked():
                raise
            async with self._freeze_lock, asyncio.timeout(self._patience_s):
                await self._qemu.control.ask("ping")

    async def _silence(self) -> str:
        while True:
            await asyncio.sleep(min(_PING_EVERY_S, self._patience_s))
            try:
                await self._ping()
            except TimeoutError:
                self._last_request = None
                return f"its kernel did not answer for {self._patience_s:g} s"
            except UnavailableError as error:
                return f"its first process failed ({error.message.removesuffix('.')})"
