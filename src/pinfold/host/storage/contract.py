"""`Storage` is the interface that every storage driver implements."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from pinfold.model.machine.storage import Room, StorageReport

HoldStill = Callable[[], AbstractAsyncContextManager[None]]
"""Freezes every writer of a volume for as long as it is entered."""


class Storage(Protocol):
    """Keeps volumes, which are directory trees with ids of `[a-z0-9_]+` that the caller chooses.

    A volume is writable, with a limit, until it is sealed; after that it never changes.

        create ──▶ writable ──seal──▶ sealed        clone: from either, to either
                                                    delete: from either

    A missing volume raises NotFoundError, a taken id ConflictError, and a full disk
    StorageFullError. A `create` or `clone` that fails or is cancelled leaves nothing. One that a
    crash cuts short leaves nothing or the whole volume.
    """

    clones_share_data: bool
    """Whether a clone is quick and takes no room, however large its source is."""

    def path(self, volume: str) -> Path:
        """Return where a volume's tree is in this mount namespace. Sealing does not move it."""

    def volumes(self) -> list[str]: ...

    async def create(self, volume: str, *, limit_bytes: int) -> None:
        """Make an empty writable volume, without waiting for the disk.

        It becomes durable when it is sealed, or when a file in it is synced.
        """

    async def clone(
        self,
        source: str,
        volume: str,
        *,
        limit_bytes: int | None,
        hold_still: HoldStill | None = None,
    ) -> None:
        """Make a durable copy of `source` as it is at one instant; sealed if there is no limit.

        Pass `hold_still` if the source has a live writer. btrfs freezes the writer for one commit,
        whatever the number of files; the directory driver freezes it for the whole copy.
        """

    async def seal(self, volume: str) -> None:
        """Sync a volume and make it final. Its writers must be gone. Sealing twice is fine.

        btrfs refuses writes from then on. The directory driver relies on read-only mounts.
        """

    async def is_untouched(self, volume: str, source: str) -> bool | None:
        """Say whether a volume is a clone of `source` in which nothing has been written.

        Both are sealed. btrfs knows at once. The directory driver cannot tell, and returns None.
        """

    async def divergence(self, first: str, second: str) -> int | None:
        """Return the last btrfs transaction at whose end two sealed volumes were still one.

        With it, `host/trees` finds what differs without walking the rest. The answer is None unless
        both are within 128 clones of one volume, which may have been deleted since.
        """

    async def delete(self, volume: str) -> None:
        """Remove a volume that is no longer mounted, all at once. A missing one is fine."""

    async def size(self, volume: str, *, exact: bool = False) -> int:
        """Return the bytes that a volume's data and metadata take, shared with others or not.

        Past some hundreds of files btrfs answers with an estimate, which can miss the latest
        deletions and data shared in from other volumes. `exact` reads the whole volume instead,
        once if it is sealed.
        """

    async def set_limit(self, volume: str, limit_bytes: int) -> None:
        """Change the limit of a writable volume. Inherited data counts towards it."""

    async def over_limit(self, volume: str) -> bool:
        """Say whether to stop a volume's writer. Call it about once a second for each volume.

        It never waits: it starts a measurement if one is due, and uses the previous result. Where
        the kernel enforces limits the answer is False, and measuring only credits deleted files to
        the quota. A volume that starts over its limit is reported only if it grows.
        """

    async def maintain(self) -> None:
        """Fit the pool to the disk, and give freed space back. Call it about once a second."""

    def room(self) -> Room:
        """Return the free space graded ok, low or critical. This is as cheap as `statfs`."""

    def report(self) -> StorageReport: ...

    async def close(self) -> None:
        """Close the storage. Sandboxes keep their mounted volumes. It is safe to call twice."""
