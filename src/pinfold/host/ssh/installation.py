"""Copies the server's OpenSSH into a session's memory, when the session first needs it."""

import contextlib
import stat
from collections.abc import AsyncIterator
from pathlib import Path

import zstandard

from pinfold.host.guest.files import Files
from pinfold.host.images.builtin.cache import LayerCache, require_private
from pinfold.host.ssh.layer import OPENSSH, PLACE
from pinfold.host.threads import in_thread
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.io.tar_streams import read_archive
from pinfold.model.machine.execution import FileEntry, TreePiece
from pinfold.model.machine.images import Progress
from pinfold.model.units import MIB

_COMPLETE = f"{PLACE}/complete"
"""This file is made last, so a copy that was cut short is made again."""
_MAX_BYTES = 64 * MIB


class OpenSsh:
    """Keeps OpenSSH in the machine's cache of layers, and installs it in sessions."""

    def __init__(self, cache: Path) -> None:
        self._cache = LayerCache(cache, ())

    async def fetch(self, progress: Progress, *, renew: bool = False) -> Path:
        """Return the layer's file, after fetching it if it is missing or `renew` is set."""
        # The lock may be held for minutes by the build of an image.
        if not renew and (layer := self._cache.find(OPENSSH)):
            require_private(layer.path.parent)
            return layer.path
        async with self._cache.locked(progress):
            found = None if renew else self._cache.find(OPENSSH)
            return (found or await self._cache.make(OPENSSH, progress)).path

    async def install(self, root: Files) -> None:
        """Install OpenSSH in a session that lacks it. Calls for one session must not overlap.

        PLACE is a directory of /dev, where only root can make or replace anything. In /dev/shm, any
        user could take its name once root had removed it, and put a library there for root's sshd.
        """
        with contextlib.suppress(NotFoundError):
            await root.stat(_COMPLETE, follow=False)
            return
        layer = await self.fetch(lambda _: None)
        try:
            await _make(root, PLACE, stat.S_IFDIR | 0o711)
            await root.unpack(PLACE, read_archive(_expanded(layer), max_bytes=_MAX_BYTES))
            await _make(root, _COMPLETE, stat.S_IFREG | 0o600)
        except PinfoldError:
            with contextlib.suppress(PinfoldError):
                await root.remove(PLACE, recursive=True)
            raise


async def _make(root: Files, path: str, mode: int) -> None:
    async def entry() -> AsyncIterator[TreePiece]:
        yield FileEntry(path.lstrip("/"), mode)

    await root.unpack("/", entry())


async def _expanded(layer: Path) -> AsyncIterator[bytes]:
    with zstandard.open(layer) as tar:
        while chunk := await in_thread(tar.read, MIB):
            yield chunk
