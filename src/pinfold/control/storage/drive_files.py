"""Reads and changes a drive's files for a caller who has no sandbox.

Each call gets a container of its own, with no image and no network, in which only the guest's file
calls run. The catalog never names it, so neither a lost client nor a dead server leaves it behind.
"""

import contextlib
import dataclasses
import posixpath
import stat
from collections import Counter
from collections.abc import AsyncIterator, Iterator

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import require_disk_space
from pinfold.control.storage.drives import Drives
from pinfold.control.storage.mounts import Mounts
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.guest.files import MAX_PATH_BYTES
from pinfold.host.guest.files import Files as Files
from pinfold.host.machine import DRIVE_PATH, Host
from pinfold.model.errors import CapacityError, InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.machine.execution import ROOT, Identity, Resources
from pinfold.model.records import Drive
from pinfold.model.units import MIB

MAX_CALLS_OF_PROJECT = 16
_RESOURCES = Resources(vcpus=1, memory_mib=256, processes=16, disk_bytes=0)
_FIRST_OWNER = "1000:1000"
"""The user of the built-in images, and the first one of most others."""


def path_in_drive(path: str) -> str:
    """Return where a path, which starts at the drive's top, is for the `Files` of this module."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    joined = posixpath.join(DRIVE_PATH, *names)
    if ".." in names or len(joined.encode(errors="surrogateescape")) > MAX_PATH_BYTES:
        raise InvalidRequestError("path: use one of up to 4,000 bytes, without `..`.")
    return joined


@dataclasses.dataclass(frozen=True, slots=True)
class DriveFiles:
    """Opens a version of a drive for reading, or the drive for one change."""

    _host: Host
    _admission: Admission
    _reclaimer: Reclaimer
    _drives: Drives
    _mounts: Mounts
    _calls: Counter[str] = dataclasses.field(default_factory=Counter)

    @contextlib.asynccontextmanager
    async def reading(self, drive: Drive, number: int | None) -> AsyncIterator[Files]:
        """Yield the files of a version, by default the latest, with the rights of root."""
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._turn(drive.project))
            if drive.head or number:
                version = await stack.enter_async_context(self._drives.pinned(drive, number))
                volume = version.volume
            else:
                volume = await stack.enter_async_context(self._reclaimer.new_volume())
                await self._host.create_volume(volume, "drive", limit_bytes=16 * MIB)
            yield await stack.enter_async_context(self._opened(volume, writable=False))

    @contextlib.asynccontextmanager
    async def changing(self, drive: Drive, path: str) -> AsyncIterator[Files]:
        """Hold the drive's lease, and commit the block's changes at `path` unless it fails.

        They are made as the owner of the nearest directory, so that its sandboxes can change them.
        """
        require_disk_space(self._host.volumes)
        with self._turn(drive.project):
            async with (
                self._mounts.uploading(drive) as volume,
                self._opened(volume, writable=True) as as_root,
            ):
                if not self._drives.get(drive.project, drive.id).head:
                    await as_root.claim(DRIVE_PATH, user=_FIRST_OWNER)
                yield Files(as_root.guest, await _owner_of_nearest_directory(as_root, path))

    @contextlib.contextmanager
    def _turn(self, project: str) -> Iterator[None]:
        if self._calls[project] >= MAX_CALLS_OF_PROJECT:
            raise CapacityError(
                f"The project has {MAX_CALLS_OF_PROJECT} calls to drives' files under way, which "
                "is the most. Wait for one to end."
            )
        self._calls[project] += 1
        try:
            yield
        finally:
            self._calls[project] -= 1

    @contextlib.asynccontextmanager
    async def _opened(self, volume: str, *, writable: bool) -> AsyncIterator[Files]:
        async with (
            self._admission.admitted_briefly("container"),
            self._host.drive_container(volume, _RESOURCES, writable=writable) as guest,
        ):
            try:
                yield Files(guest, ROOT)
            except PinfoldError as error:
                raise _in_callers_words(error) from None


async def _owner_of_nearest_directory(files: Files, path: str) -> Identity:
    while True:
        with contextlib.suppress(NotFoundError):
            if stat.S_ISDIR((found := await files.stat(path, follow=True)).mode):
                return Identity(f"{found.uid}:{found.gid}")
        path = posixpath.dirname(path)


def _in_callers_words(error: PinfoldError) -> PinfoldError:
    """Name paths from the drive's top, and explain the read-only files that lie outside it."""
    message = error.message.replace(f"{DRIVE_PATH}/", "/", 1).replace(f"'{DRIVE_PATH}'", "'/'", 1)
    if error.details.get("errno") == "EROFS":
        message = "path: a symlink on the way leads out of the drive. Name the place itself."
    return type(error)(message, code=error.code, details=error.details)
