"""Sandboxes that are being created or resumed are tracked, so that they can be seen and deleted.

A boot holds its sandbox's lock and is recorded only when it is complete, but it may first wait for
room or fetch a large repository.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from typing import TypeVar

from pinfold.control.concurrency import cancelled_by
from pinfold.model.errors import ConflictError
from pinfold.model.records import Sandbox

T = TypeVar("T")


class PendingBoot:
    """A pending boot tracks one sandbox whose session is still being booted."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.is_over = asyncio.Event()
        self._is_cancelled = False
        self._wait: asyncio.Timeout | None = None

    def cancel(self) -> None:
        """Have the boot fail at its present wait, or at its next one."""
        if self._wait and not self._is_cancelled:
            self._wait.reschedule(0)
        self._is_cancelled = True

    async def unless_cancelled(self, wait: Awaitable[T]) -> T:
        """Await `wait`. If the sandbox is deleted first, cancel it and raise ConflictError."""
        try:
            async with asyncio.timeout(0 if self._is_cancelled else None) as self._wait:
                outcome = await wait
        except TimeoutError:
            if not self._is_cancelled:
                raise
        finally:
            self._wait = None
        if self._is_cancelled:
            raise ConflictError(
                f"The sandbox {self.sandbox.name!r} was deleted while it was starting.",
                code="sandbox_deleted",
            )
        return outcome


class PendingBoots:
    """Holds every pending boot, by project and sandbox name."""

    def __init__(self) -> None:
        self._boots: dict[tuple[str, str], PendingBoot] = {}
        self._being_deleted: list[tuple[str, str]] = []

    @contextlib.contextmanager
    def booting(self, sandbox: Sandbox) -> Iterator[None]:
        """List a sandbox as booting during the block. The caller holds the lock of its name."""
        key = sandbox.project, sandbox.name
        boot = self._boots[key] = PendingBoot(sandbox)
        if sandbox.status != "pending" and key in self._being_deleted:
            boot.cancel()
        try:
            with cancelled_by(boot.unless_cancelled):
                yield
        finally:
            del self._boots[key]
            boot.is_over.set()

    @contextlib.contextmanager
    def refusing_resumes(self, project: str, name: str) -> Iterator[None]:
        """Cancel resumes that begin during the block, since the sandbox is about to be deleted."""
        self._being_deleted.append((project, name))
        try:
            yield
        finally:
            self._being_deleted.remove((project, name))

    def find(self, project: str, name: str) -> PendingBoot | None:
        return self._boots.get((project, name))

    def being_created(self, project: str) -> list[Sandbox]:
        """Return a project's sandboxes that are being created, newest first."""
        sandboxes = (boot.sandbox for boot in reversed(self._boots.values()))
        return [each for each in sandboxes if each.project == project and each.status == "pending"]
