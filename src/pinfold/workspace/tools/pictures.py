"""Checks that a picture is whole, and of a size that every provider takes.

A provider refuses a whole request for one bad picture. The bytes are hostile, so only their
framing is walked, in Python. No pixel is ever decoded here, and so none is resized either.
"""

import re
import struct
from binascii import crc32

from pinfold.workspace.tools.calls import ToolError
from pinfold.workspace.tools.results import MAX_ATTACHMENT, Attachment

_MAX_SIDE = 8000  # Anthropic refuses more.
_MAX_PIXELS = 30_000_000  # OpenAI refuses more than 30,000 squares of 32 pixels.
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SHRINK = "Make a smaller or cropped copy with bash, as with Pillow or ImageMagick, and read that."


def is_picture(data: bytes) -> bool:
    # Every picture has a NUL, and a text that happens to start with "GIF89a" has none.
    return bool(_SIGNATURE.match(data)) and b"\0" in data


def picture(name: str, data: bytes) -> Attachment:
    """Make an attachment of a picture, or raise a `ToolError` that calls it `name`."""
    found = _SIGNATURE.match(data)
    if not (kind := found and found.lastgroup):
        raise ToolError(f"{name} is not a PNG, JPEG, GIF or WebP picture.")
    if len(data) > MAX_ATTACHMENT:
        raise ToolError(
            f"{name} has {len(data):,} bytes, and a picture may have {MAX_ATTACHMENT:,}. {_SHRINK}"
        )
    try:
        width, height, still = _READERS[kind](data)
        _require(width and height)
    except (ValueError, IndexError, struct.error):
        raise ToolError(
            f"{name} is a damaged or unfinished {kind.upper()} picture. Make it again."
        ) from None
    if max(width, height) > _MAX_SIDE or width * height > _MAX_PIXELS:
        raise ToolError(
            f"{name} has {width}x{height} pixels, and a picture may have {_MAX_SIDE:,} to a side "
            f"and {_MAX_PIXELS:,} in all. {_SHRINK}"
        )
    return Attachment(f"image/{kind}", still, width, height)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _png(data: bytes) -> tuple[int, int, bytes]:
    _require(data[12:16] == b"IHDR")
    at, kind, has_pixels = 8, b"", False
    while kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 8 + size
        _require(struct.unpack_from(">I", data, end) == (crc32(data[at + 4 : end]),))
        at, has_pixels = end + 4, has_pixels or kind == b"IDAT"
    _require(has_pixels)
    width, height = struct.unpack_from(">II", data, 16)
    return width, height, data


def _jpeg(data: bytes) -> tuple[int, int, bytes]:
    at, width, height = 2, 0, 0
    # Libraries skip stray bytes and padding between segments, so real files have some.
    while (marker := data[(at := data.index(b"\xff", at)) + 1]) != 0xDA:
        if marker in (0x00, 0xFF):
            at += 1
            continue
        if marker in _JPEG_FRAMES:
            height, width = struct.unpack_from(">HH", data, at + 5)
        at += 2 + struct.unpack_from(">H", data, at + 2)[0]
    _require(data.find(b"\xff\xd9", at) > 0)
    return width, height, data


def _gif(data: bytes) -> tuple[int, int, bytes]:
    """Keep only the first frame, since OpenAI refuses an animation."""

    def colours(flags: int) -> int:
        return 3 << ((flags & 7) + 1) if flags & 0x80 else 0

    def after_blocks(at: int) -> int:
        while data[at]:
            at += data[at] + 1
        return at + 1

    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = 13 + colours(flags)
    while data[at] == ord("!"):
        at = after_blocks(at + 2)
    mark, left, top, across, down, flags = struct.unpack_from("<cHHHHB", data, at)
    _require(mark == b",")
    end = after_blocks(at + 11 + colours(flags))
    return max(width, left + across), max(height, top + down), data[:end] + b";"


def _webp(data: bytes) -> tuple[int, int, bytes]:
    size, kind = struct.unpack_from("<I4x4s", data, 4)
    _require(len(data) >= size + 8)
    if kind == b"VP8X":
        across, down = struct.unpack_from("3s3s", data, 24)
        return int.from_bytes(across, "little") + 1, int.from_bytes(down, "little") + 1, data
    if kind == b"VP8L":
        mark, bits = struct.unpack_from("<cI", data, 20)
        _require(mark == b"/")
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1, data
    mark, width, height = struct.unpack_from("<3sHH", data, 23)
    _require(kind == b"VP8 " and mark == b"\x9d\x01\x2a")
    return width & 0x3FFF, height & 0x3FFF, data


_READERS = {"png": _png, "jpeg": _jpeg, "gif": _gif, "webp": _webp}
