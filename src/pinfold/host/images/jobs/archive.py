"""Splits an image archive into its files."""

import posixpath
import sys

from pinfold.host.images.jobs.streams import Allowance, Decompressed, Metered, copy, size_complaint
from pinfold.host.images.jobs.tar import reading_tar
from pinfold.host.images.limits import MAX_ARCHIVE_ENTRIES
from pinfold.model.io import tar


def split_archive(max_bytes: int) -> dict[str, int]:
    """Write the files of the tar on standard input as /0, /1 and so on; return each name's number.

    No name from the archive becomes a path, so the server can safely open the results.
    """
    upload = Metered(sys.stdin.buffer, Allowance(max_bytes, size_complaint(max_bytes)))
    expanded = Metered(Decompressed(upload), Allowance(max_bytes, size_complaint(max_bytes)))
    entries = Allowance(
        MAX_ARCHIVE_ENTRIES,
        f"The archive has over {MAX_ARCHIVE_ENTRIES} entries, so it is not an image archive. "
        "Make one with docker save, not docker export.",
    )
    files: dict[str, int] = {}
    links: dict[str, str] = {}
    with reading_tar(expanded) as members:
        for number, member in enumerate(members):
            entries.spend(1)
            kind = member.header.kind
            if member.header.is_file:
                with open(f"/{number}", "xb") as file:
                    copy(member.content, file)
                files[member.name] = number
            elif kind in (tar.SYMLINK, tar.HARD_LINK):
                # This is how `docker save` stores a layer that it has stored already.
                start = posixpath.dirname(member.name) if kind == tar.SYMLINK else ""
                links[member.name] = posixpath.normpath(posixpath.join(start, member.link))
    return {name: files[target] for name, target in links.items() if target in files} | files
