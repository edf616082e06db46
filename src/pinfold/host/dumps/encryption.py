"""This module encrypts a dump into a directory, and decrypts it again.

The directory has an `index` of the dump's files, and their data, less any holes, in a few stripes
that threads work on side by side. Each of these is one Cobblestone message (C2SP's chunked
encryption), whose context names the format, the snapshot and the message itself. So none can be
changed, cut short or swapped for another unnoticed.
"""

import asyncio
import contextlib
import errno
import functools
import itertools
import json
import math
import os
import stat
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from pinfold.host.cancellation import uninterrupted
from pinfold.host.linux.files import closing_fd
from pinfold.host.threads import Threads
from pinfold.host.trees.jobs.inodes import data_ranges
from pinfold.model.units import KIB, MIB

FORMAT = 1
_INDEX = "index"
_MOST_STRIPES = 4
_LEAST_STRIPE_BYTES = 16 * MIB
_BLOCK_BYTES = 512 * KIB
_BUFFER_BYTES = 2 * _BLOCK_BYTES
"""There is room for the tags, and for what the cipher held back from the block before."""

Extent = tuple[str, int, int]
"""An extent is a file's relative path, and the offset and length of some of its data."""

_in_thread = Threads(2 * _MOST_STRIPES, "dumps").run


class DamagedDumpError(Exception):
    """The directory does not hold what was encrypted with this key for this snapshot."""


@dataclass(frozen=True, slots=True)
class DumpKey:
    """A key is the secret of one dump, with the id of the snapshot that the dump belongs to."""

    secret: bytes
    snapshot_id: str

    @classmethod
    def generate(cls, snapshot_id: str) -> "DumpKey":
        return cls(Cobblestone256Encryptor.generate_key(), snapshot_id)

    def context(self, message: str) -> bytes:
        return f"pinfold dump {FORMAT} {self.snapshot_id} {message}".encode()


async def encrypt_dump(plain: Path, stored: Path, key: DumpKey) -> None:
    """Encrypt the tree `plain` into the empty directory `stored`. The caller syncs that."""
    stripes = await _in_thread(_write_index, plain, stored, key)
    await _each_stripe(functools.partial(_encrypt_stripe, plain, stored, key), stripes)


async def decrypt_dump(stored: Path, plain: Path, key: DumpKey) -> None:
    """Make the dump again in `plain`. After a `DamagedDumpError`, none of that may be used."""
    try:
        stripes = await _in_thread(_follow_index, stored, plain, key)
        await _each_stripe(functools.partial(_decrypt_stripe, stored, plain, key), stripes)
    except (InvalidTag, FileNotFoundError) as error:
        raise DamagedDumpError from error
    except OSError as error:
        if error.errno == errno.EIO:  # btrfs reports a wrong checksum so.
            raise DamagedDumpError from error
        raise


async def _each_stripe(
    work: Callable[[str, list[Extent]], None], stripes: list[list[Extent]]
) -> None:
    """Work on all stripes at once. A failure waits for the others, which use the same files."""
    calls = (_in_thread(work, str(number), each) for number, each in enumerate(stripes))
    for outcome in await uninterrupted(asyncio.gather(*calls, return_exceptions=True)):
        if outcome:
            raise outcome


def _write_index(plain: Path, stored: Path, key: DumpKey) -> list[list[Extent]]:
    entries, extents = [], list[Extent]()
    for path in sorted(plain.rglob("*")):
        name, found = str(path.relative_to(plain)), path.lstat()
        entries.append((name, found.st_mode, found.st_size))
        if stat.S_ISREG(found.st_mode):
            with closing_fd(os.open(path, os.O_RDONLY)) as fd:
                ranges = data_ranges(fd, found.st_size)
                extents += ((name, start, end - start) for start, end in ranges)
        elif not stat.S_ISDIR(found.st_mode):
            raise OSError(f"{name} in the dump is not a plain file")
    stripes = _striped(extents)
    cipher = Cobblestone256Encryptor(key.secret, key.context(_INDEX))
    index = json.dumps({"entries": entries, "stripes": stripes}).encode()
    (stored / f"{_INDEX}.{FORMAT}").write_bytes(cipher.update(index) + cipher.finalize())
    return stripes


def _follow_index(stored: Path, plain: Path, key: DumpKey) -> list[list[Extent]]:
    """Make the dump's directories and its files, as yet all holes, and return its stripes."""
    cipher = Cobblestone256Decryptor(key.secret, key.context(_INDEX))
    sealed = (stored / f"{_INDEX}.{FORMAT}").read_bytes()
    index = json.loads(cipher.update(sealed) + cipher.finalize())
    for name, mode, size in index["entries"]:
        if stat.S_ISDIR(mode):
            (plain / name).mkdir(stat.S_IMODE(mode), exist_ok=True)
        else:
            with closing_fd(os.open(plain / name, os.O_WRONLY | os.O_CREAT, mode)) as fd:
                os.ftruncate(fd, size)
    stripes: list[list[Extent]] = index["stripes"]
    return stripes


def _striped(extents: list[Extent]) -> list[list[Extent]]:
    """Cut the extents into stripes of equal size."""
    total = sum(length for _, _, length in extents)
    share = max(math.ceil(total / _MOST_STRIPES), _LEAST_STRIPE_BYTES)
    stripes: list[list[Extent]] = []
    room = 0
    for name, offset, length in extents:
        start, end = offset, offset + length
        while start < end:
            if not room:
                stripes.append([])
                room = share
            size = min(end - start, room)
            stripes[-1].append((name, start, size))
            start, room = start + size, room - size
    return stripes


def _blocks(plain: Path, stripe: list[Extent], flags: int) -> Iterator[tuple[int, int, int]]:
    """Yield the descriptor, the offset and the length of each block of a stripe's data."""
    for name, extents in itertools.groupby(stripe, key=lambda extent: extent[0]):
        with closing_fd(os.open(plain / name, flags)) as fd:
            for _, offset, length in extents:
                for start in range(offset, offset + length, _BLOCK_BYTES):
                    yield fd, start, min(_BLOCK_BYTES, offset + length - start)


def _encrypt_stripe(
    plain: Path, stored: Path, key: DumpKey, name: str, stripe: list[Extent]
) -> None:
    cipher = Cobblestone256Encryptor(key.secret, key.context(name))
    clear, sealed = memoryview(bytearray(_BLOCK_BYTES)), memoryview(bytearray(_BUFFER_BYTES))
    with (stored / name).open("xb") as output:
        for fd, offset, length in _blocks(plain, stripe, os.O_RDONLY):
            if os.preadv(fd, [clear[:length]], offset) != length:
                raise OSError("a file of the dump shrank while it was read")
            output.write(sealed[: cipher.update_into(clear[:length], sealed)])
        output.write(cipher.finalize())


def _decrypt_stripe(
    stored: Path, plain: Path, key: DumpKey, name: str, stripe: list[Extent]
) -> None:
    with contextlib.closing(_decrypted(stored, key, name)) as pieces:
        piece = memoryview(b"")
        for fd, offset, length in _blocks(plain, stripe, os.O_WRONLY):
            start, end = offset, offset + length
            while start < end:
                while not piece:
                    piece = next(pieces)
                written = os.pwrite(fd, piece[: end - start], start)
                piece, start = piece[written:], start + written
        for _ in pieces:  # The message's end is checked only once it is reached.
            pass


def _decrypted(stored: Path, key: DumpKey, name: str) -> Generator[memoryview]:
    """Yield a message in pieces, each of which is overwritten by the next."""
    cipher = Cobblestone256Decryptor(key.secret, key.context(name))
    sealed, clear = memoryview(bytearray(_BLOCK_BYTES)), memoryview(bytearray(_BUFFER_BYTES))
    with (stored / name).open("rb", buffering=0) as source:
        while length := source.readinto(sealed):
            yield clear[: cipher.update_into(sealed[:length], clear)]
    yield memoryview(cipher.finalize())
