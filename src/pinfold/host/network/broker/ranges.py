"""Range requests, with which a client could otherwise fetch a secret in unrecognisable slices.

The server is asked for a margin on both sides, which is masked with the rest and then cut off.
"""

import re
from dataclasses import dataclass
from typing import Self

from pinfold.host.network.broker.messages import (
    Body,
    BrokerError,
    Headers,
    Request,
    Response,
    values,
    without,
)

_RANGE = re.compile(rb"bytes=([0-9]{0,18})-([0-9]{0,18})")
_CONTENT_RANGE = re.compile(rb"bytes ([0-9]{1,18})-([0-9]{1,18})/([0-9]{1,18})")


@dataclass(frozen=True, slots=True)
class ByteRange:
    first: int | None
    last: int | None
    """Without `first`, a count of final bytes."""
    margin: int

    @classmethod
    def of(cls, request: Request, margin: int) -> Self | None:
        """None for anything but one range of a GET. HTTP lets us ignore the others."""
        found = _RANGE.fullmatch(b",".join(values(request.headers, b"range")))
        if request.method != b"GET" or not found or not any(found.groups()):
            return None
        first, last = (int(number) if number else None for number in found.groups())
        backwards = first is not None and last is not None and last < first
        return None if backwards else cls(first, last, margin)

    def widened(self) -> bytes:
        first = b"" if self.first is None else b"%d" % max(0, self.first - self.margin)
        last = b"" if self.last is None else b"%d" % (self.last + self.margin)
        return b"bytes=%b-%b" % (first, last)

    def narrow(self, response: Response) -> Response:
        """Turns the masked 206 for the widened range into the answer to the client's own."""
        found = _CONTENT_RANGE.fullmatch(b",".join(values(response.headers, b"content-range")))
        if not found or not response.body:
            raise unexpected_part()
        start, end, total = map(int, found.groups())
        first = max(0, total - (self.last or 0)) if self.first is None else self.first
        last = total if self.first is None or self.last is None else self.last
        if first >= total:
            headers = [(b"Content-Range", b"bytes */%d" % total), (b"Content-Length", b"0")]
            return Response(416, headers, None)
        last = min(last, end if end == total - 1 else end - self.margin)
        if start > max(0, first - self.margin) or last < first:
            raise unexpected_part()
        size = last - first + 1
        headers = without(response.headers, (b"content-range", b"content-length"))
        headers.append((b"Content-Range", b"bytes %d-%d/%d" % (first, last, total)))
        headers.append((b"Content-Length", b"%d" % size))
        return Response(206, headers, _Slice(response.body, first - start, size), response.reason)


def unexpected_part() -> BrokerError:
    return BrokerError(502, "the server sent a part that cannot be checked for secrets")


class _Slice:
    def __init__(self, body: Body, skip: int, size: int) -> None:
        self.trailers: Headers = []
        self._body = body
        self._start = skip
        self._end = skip + size

    async def read(self) -> bytes:
        while data := await self._body.read():
            kept = data[max(0, self._start) : max(0, self._end)]
            self._start -= len(data)
            self._end -= len(data)
            if kept:
                return kept
        return b""
