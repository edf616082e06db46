"""Fetching contents that a scan has copied aside in the sandbox, and checking them."""

import io
import re
from collections.abc import Collection, Iterator
from contextlib import closing

from pinfold.model.errors import TooLargeError
from pinfold.model.units import GIB, format_size
from pinfold.workspace.transfer.disk import CHUNK_BYTES
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.git.packs import WrongSizeError
from pinfold.workspace.transfer.records import Progress
from pinfold.workspace.transfer.remote import Remote

MAX_FETCH_BYTES = 8 * GIB

_HEADER = re.compile(rb"([0-9a-f]{40}) blob (\d{1,18})\n")
IN_SCRATCH = """
enter
export GIT_INDEX_FILE="$own/scratch/index" GIT_OBJECT_DIRECTORY="$own/scratch"
"""
# Most changes are small. Sent along with their list, they spare two more calls.
SEND_AHEAD = "git ls-files --stage | cut -c8-47 | git cat-file --batch | head -c 131072"
_BUNDLE = f"""{IN_SCRATCH}
git cat-file --batch --buffer >"$own/scratch/bundle"
wc -c <"$own/scratch/bundle"
"""


def check_size(remote: Remote, size: int) -> None:
    if size > MAX_FETCH_BYTES:
        raise TooLargeError(
            f"The files that changed in {remote.sandbox.name} take over "
            f"{format_size(MAX_FETCH_BYTES)}. Add the largest to its .gitignore."
        )


def take_ahead(ahead: bytes, oids: Collection[str], objects: Objects) -> dict[str, int]:
    """Stores those of `oids` that came whole and intact. Returns their sizes."""
    sizes, end = {}, -1
    with objects.writer() as writer:
        while header := _HEADER.match(ahead, end + 1):
            oid, size = header[1].decode(), int(header[2])
            if (end := header.end() + size) > len(ahead):
                break
            if oid in oids and writer.add(size, [ahead[header.end() : end]]) == oid:
                sizes[oid] = size
    return sizes


def fetch(
    remote: Remote, oids: Collection[str], objects: Objects, progress: Progress
) -> dict[str, int]:
    """Returns their sizes."""
    # Through a file, because the server keeps only so much of a command's output.
    said = remote.run(_BUNDLE, stdin="".join(f"{oid}\n" for oid in oids).encode()).stdout.strip()
    if not (said.isdigit() and len(said) < 19):
        raise remote.nonsense("its size is not a number")
    total, done, sizes = int(said), 0, {}
    check_size(remote, total)

    def content(size: int) -> Iterator[bytes]:
        nonlocal done
        while size and (chunk := stream.read(min(size, CHUNK_BYTES))):
            size -= len(chunk)
            progress("fetch", done := done + len(chunk), total)
            yield chunk

    source = _Stream(remote.sandbox.files.read_chunks(f"{remote.own}/scratch/bundle"))
    with closing(io.BufferedReader(source)) as stream, objects.writer() as writer:
        for oid in oids:
            header = _HEADER.fullmatch(stream.readline(100))
            if not header or done + (size := int(header[2])) > total:
                raise remote.nonsense("a file is missing or larger than announced")
            try:
                intact = writer.add(size, content(size)) == oid and stream.read(1) == b"\n"
            except WrongSizeError:
                intact = False
            if not intact:
                raise remote.nonsense("a file does not match its hash")
            sizes[oid] = size
    progress("fetch", total, total)
    if total > CHUNK_BYTES:  # Otherwise it is not worth a call: the next scan removes it.
        remote.run('rm -rf "$own/scratch"')
    return sizes


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        self._rest = self._rest or memoryview(next(filter(None, self._chunks), b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
