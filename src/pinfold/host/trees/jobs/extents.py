"""Where a file's data lies on its filesystem, from linux/fiemap.h."""

import fcntl
import struct

_FS_IOC_FIEMAP = 0xC020660B
_FLAG_SYNC = 1
_EXTENT_LAST = 1
_EXTENT_SHARED = 0x2000
_BATCH = 16
_REQUEST = struct.Struct("=QQIII4x")
_EXTENT = struct.Struct("=QQQ16xI12x")


def extent_map(fd: int, size: int) -> list[tuple[int, int, int]] | None:
    """Each extent's offset, address and length. None if those do not settle the content."""
    extents = []
    start = 0
    while start < size:
        buffer = bytearray(_REQUEST.pack(start, size - start, _FLAG_SYNC, 0, _BATCH))
        buffer += bytes(_BATCH * _EXTENT.size)
        fcntl.ioctl(fd, _FS_IOC_FIEMAP, buffer)
        count = _REQUEST.unpack_from(buffer)[3]
        for index in range(count):
            offset, address, length, flags = _EXTENT.unpack_from(
                buffer, _REQUEST.size + index * _EXTENT.size
            )
            # Inline data has no address, and all parts of a compressed extent have the same one.
            if flags & ~(_EXTENT_LAST | _EXTENT_SHARED):
                return None
            extents.append((offset, address, length))
            start = offset + length
        if count < _BATCH:
            break
    return extents
