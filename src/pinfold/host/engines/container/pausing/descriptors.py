"""Looks at a container's descriptors, each of which criu makes again as the container's root."""

import contextlib
import mmap
import os
import re
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.host.engines.container.pausing.survey import Thread
from pinfold.host.engines.pausing import DumpError
from pinfold.model.units import KIB, format_size

MOST_DESCRIPTORS = 1 << 18
"""Children inherit descriptors almost for free, so a container could hold the server for hours."""
_PATH_PER_DESCRIPTOR = 256
_NAMELESS = ("pipe:", "socket:")
_VIEW_OF_MEMORY = re.compile(rb"\x32[\0-\x7f](/proc/\d+/(?:task/\d+/)?(?:mem|environ))")
"""This matches the field of criu's image that has an open file's path."""


@dataclass(frozen=True, slots=True)
class Descriptors:
    """Holds what the manifest keeps of descriptors."""

    open_drive_files: dict[str, list[int]] = field(default_factory=dict)
    owners: dict[str, dict[str, list[int]]] = field(default_factory=dict)


def look_at(threads: Collection[Thread], drives: Collection[str], most_bytes: int) -> Descriptors:
    """Go through the descriptors of stopped processes. Refuse a dump over `most_bytes`.

    A dump holds deleted files that are open, and each process's own copy of memory that it shares
    with its parent.
    """
    result, seen, sizes, count = Descriptors(), set(), [], 0
    inside = tuple(f"{drive}/" for drive in drives)
    for process in (each for each in threads if each.id == each.process):
        size = int(process.status["RssAnon"].split()[0]) * KIB
        for number, target, found in _descriptors_of(process.id):
            if (count := count + 1 + len(target) // _PATH_PER_DESCRIPTOR) > MOST_DESCRIPTORS:
                raise DumpError(
                    f"it has over {MOST_DESCRIPTORS:,} descriptors open, some of them in {process}"
                )
            if found is None:
                continue
            is_new = (found.st_dev, found.st_ino) not in seen
            seen.add((found.st_dev, found.st_ino))
            if is_new and target.startswith(_NAMELESS):
                owner = [found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)]
                result.owners.setdefault(process.id_inside, {})[number] = owner
            elif stat.S_ISREG(found.st_mode) and not found.st_nlink:
                size += found.st_blocks * 512 * is_new
            elif stat.S_ISREG(found.st_mode) and _is_named_in(target, inside):
                result.open_drive_files[target] = [found.st_size, found.st_mtime_ns]
        sizes.append((size, str(process)))
    if sum(size for size, _ in sizes) > most_bytes:
        raise DumpError(
            f"its memory and its deleted files come to more than {format_size(most_bytes)}, and "
            f"{max(sizes)[1]} has the most"
        )
    return result


def refuse_views_of_memory(dump: Path) -> None:
    """Refuse a dump from which criu would open a process's memory for someone.

    The kernel ties such a descriptor to the program that ran when it was opened. A new one would
    reach a setuid program that the process has run since. The image is searched, and not /proc,
    since a descriptor may be on its way through a socket.
    """
    with (
        (dump / "files.img").open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image,
    ):
        if found := _VIEW_OF_MEMORY.search(image):
            raise DumpError(f"a process has {found[1].decode()!r} open, which cannot be restored")


def give_back(process: Thread, owners: Mapping[str, list[int]]) -> None:
    """Return a process's pipes and sockets to their owners, or /dev/stdout would not open."""
    for number, (uid, gid, mode) in owners.items():
        if os.readlink(link := f"/proc/{process.id}/fd/{number}").startswith(_NAMELESS):
            os.chown(link, uid, gid)
            os.chmod(link, mode)


def _is_named_in(path: str, directories: tuple[str, ...]) -> bool:
    return path.startswith(directories) and not path.endswith(" (deleted)")


def _descriptors_of(pid: int) -> Iterator[tuple[str, str, os.stat_result | None]]:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            try:
                yield number, os.readlink(link), os.stat(link)
            except OSError:  # It may be a file in /proc of a process that is gone.
                yield number, "", None
