"""Reads a layer or an image archive as a stream of entries whose names have been checked."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from pinfold.host.images.jobs.streams import Readable
from pinfold.model.errors import InvalidRequestError, TooLargeError
from pinfold.model.io import tar
from pinfold.model.units import format_size

_PATH_MAX = 4096


class Member(NamedTuple):
    """A member is one entry of a layer or of an image archive."""

    header: tar.Header
    name: str
    """The relative path. It has no `..`, `.` or empty component, and is empty for the root."""
    link: str
    mtime: int
    content: Readable
    """The entry's data, which can be read until the next member is asked for."""


@contextlib.contextmanager
def reading_tar(source: Readable) -> Iterator[Iterator[Member]]:
    """Yield an iterator of a tar's members. Tar errors in the block become Pinfold errors."""
    quirks = tar.Quirk.LOOSE_HEADERS | tar.Quirk.EMPTY_VALUES
    reader = tar.Reader(source.read, needs_end=False, quirks=quirks)
    try:
        yield (_checked(header, reader) for header in reader)
    except tar.HeaderTooLargeError:
        raise TooLargeError(
            f"A tar entry has a long chain of headers, or over {format_size(tar.MAX_HEADER_BYTES)} "
            "of headers. Shorten its name or its attributes."
        ) from None
    except tar.TarError as error:
        raise InvalidRequestError(
            f"The data is not a valid tar ({error}). "
            "Export the image again, with docker save or skopeo copy."
        ) from None


def clean_name(name: str) -> str:
    """Return `name` relative to the root, whether or not it starts with a slash."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise InvalidRequestError(f"The tar entry {quoted(name)} contains '..'. Remove it.")
    return "/".join(parts)


def quoted(name: str) -> str:
    """Shorten and quote a hostile name, so that it is fit for a message."""
    return repr(name if len(name) <= 120 else name[:120] + "...")


def _checked(header: tar.Header, content: Readable) -> Member:
    name, link = os.fsdecode(header.path), os.fsdecode(header.link)
    if any("\0" in each or len(each) >= _PATH_MAX for each in (name, link)):
        raise tar.TarError(f"a name has a NUL byte or {_PATH_MAX} bytes or more")
    if header.is_sparse:
        raise InvalidRequestError(
            f"The tar entry {quoted(name)} is a sparse file. Pack it without --sparse."
        )
    mtime = min(max(0, header.mtime_ns // 10**9), 1 << 33)
    return Member(header, clean_name(name), link, mtime, content)
