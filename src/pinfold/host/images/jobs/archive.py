"""Split an image archive into its files."""

import posixpath
import sys

from pinfold.host.images.jobs.streams import Budget, Decompressed, Metered, copy, size_complaint
from pinfold.host.images.jobs.tar import read_entries
from pinfold.host.images.limits import MAX_ARCHIVE_ENTRIES


def split_archive(max_bytes: int) -> dict[str, int]:
    """Write the files of the tar on standard input as /0, /1 and so on; return each name's number.

    No name from the archive becomes a path, so the server can safely open the results.
    """
    upload = Metered(sys.stdin.buffer, Budget(max_bytes, size_complaint(max_bytes)))
    tar = Metered(Decompressed(upload), Budget(max_bytes, size_complaint(max_bytes)))
    entries = Budget(
        MAX_ARCHIVE_ENTRIES,
        f"The archive has over {MAX_ARCHIVE_ENTRIES} entries, so it is not an image archive. "
        "Make one with docker save, not docker export.",
    )
    files: dict[str, int] = {}
    links: dict[str, str] = {}
    for number, entry in enumerate(read_entries(tar)):
        entries.spend(1)
        header = entry.header
        if header.isreg():
            with open(f"/{number}", "xb") as file:
                copy(entry.content, file)
            files[header.name] = number
        elif header.issym() or header.islnk():
            # How `docker save` stores a layer that it has stored already.
            start = posixpath.dirname(header.name) if header.issym() else ""
            links[header.name] = posixpath.normpath(posixpath.join(start, header.linkname))
    return {name: files[target] for name, target in links.items() if target in files} | files
