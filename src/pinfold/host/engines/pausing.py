"""An engine that can save a session's processes, and restore them, provides these interfaces.

A *dump* is a directory of plain files in the engine's own form. It holds secrets and dictates a
restored session's credentials, so it only ever lies in the server's own memory (a tmpfs), and only
one that this server made is ever restored. Storing it is not the engine's job.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from pinfold.host.engines.contract import Instance, Plan
from pinfold.model.machine.images import Progress


class DumpError(Exception):
    """The processes could not be saved, and run on. The message names the one at fault, if any."""


class RestoreError(Exception):
    """A dump cannot be restored here. None of its code has run, and nothing is left of the try."""


class Pausing(Protocol):
    """Saves and restores the instances that one engine booted from a plan with `pausable` set."""

    async def prepare(self, progress: Progress) -> None:
        """Fetch what saving needs, unless it is there. Raise `UnavailableError` with the fix."""

    def dumped(self, instance: Instance, dump: Path) -> AbstractAsyncContextManager[None]:
        """Write the instance's processes into the empty directory `dump`, and hold them still.

        During the block the host sees every write to the layer and the drives, so a copy made there
        matches the dump. Afterwards the processes run on, unless the block called `kill`. They also
        do after a `DumpError`, and once a new server has adopted the instance.

        The link to the guest is closed on entry. If the processes run on, `instance.guest` is then
        a new link, to which the caller reattaches the commands as it does after an adoption.
        """

    async def restore(
        self,
        name: str,
        plan: Plan,
        dump: Path,
        hostname: str,
        connect: Callable[[int], Awaitable[None]],
    ) -> Instance:
        """Return a bound instance, with its drives attached, in which a dump's processes run on.

        `plan` names copies of the files as they were during `dumped`. `connect` is given the
        instance's `pid` to wire its network. That, and all of the confinement of a fresh instance,
        is in place before any of the sandbox's code runs.

        `dump` is only read, so several restores may share it. It may be deleted afterwards.
        """
