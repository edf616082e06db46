"""This module keeps track of where volumes lie, and of what is recorded about each.

A volume has a slot: a directory named by its id, with its record in an attribute. The volume
exists while the slot holds `tree`, so one atomic step makes or unmakes it. A slot without a tree
is left over from a crash.
"""

import asyncio
import contextlib
import dataclasses
import errno
import json
import os
import re
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.host.storage.background import StorageThreads
from pinfold.host.trees.remove import remove_tree
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError

_ID = re.compile(r"[a-z0-9_]{1,200}")
_ATTRIBUTE = "trusted.pinfold.volume"


@dataclass(frozen=True, slots=True)
class VolumeRecord:
    """Records a volume's state, limit and size. The defaults are safe if a record was lost."""

    sealed: bool = False
    limit_bytes: int | None = None
    size_bytes: int | None = None
    """The size when the volume was sealed or, if it is writable, when it was made."""
    exact: bool = False
    """Whether that size was measured, not estimated."""
    lent_bytes: int = 0
    """The most that clones can be keeping of what this volume wrote."""


class VolumeSlots:
    """Manages the directory of all slots, with each volume's record and lock."""

    def __init__(self, directory: Path, threads: StorageThreads) -> None:
        self.directory = directory
        self._threads = threads
        self._records: dict[str, VolumeRecord] = {}
        self._unfinished: set[str] = set()
        self._locks = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def load(self) -> None:
        """Read every record, and delete the slots that a crash left without a tree."""
        for slot in await self._threads.run(self._load):
            await remove_tree(slot)

    def slot(self, volume: str) -> Path:
        return self.directory / _checked(volume)

    def tree(self, volume: str) -> Path:
        return self.directory.joinpath(_checked(volume), "tree")

    def volumes(self) -> list[str]:
        return sorted(self._records.keys() - self._unfinished)

    def known_bytes(self) -> int:
        return sum(record.size_bytes or 0 for record in self._records.values())

    def __contains__(self, volume: str) -> bool:
        return volume in self._records and volume not in self._unfinished

    def __getitem__(self, volume: str) -> VolumeRecord:
        if volume not in self._records:
            raise NotFoundError(f"There is no volume {volume!r}.")
        return self._records[volume]

    def finished(self, volume: str) -> VolumeRecord:
        """Return the record of a volume that is whole, and so can be cloned."""
        if volume in self._unfinished:
            raise NotFoundError(f"The volume {volume!r} is still being made.")
        return self[volume]

    def lock(self, volume: str) -> asyncio.Lock:
        """Return the lock that whatever makes, changes or removes the volume must hold."""
        return self._locks.setdefault(volume, asyncio.Lock())

    @contextlib.asynccontextmanager
    async def adding(
        self, volume: str, record: VolumeRecord, *, undo: Callable[[str], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """Reserve a new id while the block makes its volume. A failure calls `undo`.

        The volume is listed only after the block has finished.
        """
        async with self.lock(_checked(volume)):
            if volume in self._records:
                raise ConflictError(f"The volume {volume!r} already exists.")
            self._records[volume] = record
            self._unfinished.add(volume)
            try:
                yield
            except BaseException:
                await undo(volume)
                raise
            finally:
                self._unfinished.remove(volume)

    def make_slot(self, volume: str, record: VolumeRecord) -> None:
        """Make a volume's slot and store its record there. This blocks."""
        self.slot(volume).mkdir(0o711)
        self._store(volume, record)

    async def update(self, volume: str, **fields: Any) -> None:
        """Change a record, under the volume's lock. It is durable after the next sync."""
        record = dataclasses.replace(self[volume], **fields)
        if record != self[volume]:
            await self._threads.run(self._store, volume, record)
            self._records[volume] = record

    async def set_limit(self, volume: str, limit_bytes: int) -> None:
        if self[volume].sealed:
            raise ConflictError(f"The volume {volume!r} is sealed, and so has no limit.")
        await self.update(volume, limit_bytes=limit_bytes)

    def drop(self, volume: str) -> None:
        self._records.pop(volume, None)

    def _store(self, volume: str, record: VolumeRecord) -> None:
        os.setxattr(self.slot(volume), _ATTRIBUTE, json.dumps(dataclasses.asdict(record)).encode())

    def _load(self) -> list[Path]:
        self.directory.mkdir(0o711, exist_ok=True)
        leftovers = []
        for volume in filter(_ID.fullmatch, os.listdir(self.directory)):
            try:
                self.tree(volume).lstat()
            except FileNotFoundError:
                leftovers.append(self.slot(volume))
            else:
                self._records[volume] = _read_record(self.slot(volume))
        return leftovers


def _checked(volume: str) -> str:
    if not _ID.fullmatch(volume):
        raise InvalidRequestError(f"{volume!r} is not a volume id: use a-z, 0-9 and _.")
    return volume


def _read_record(slot: Path) -> VolumeRecord:
    try:
        return VolumeRecord(**json.loads(os.getxattr(slot, _ATTRIBUTE)))
    except OSError as error:
        if error.errno != errno.ENODATA:
            raise
        return VolumeRecord()
