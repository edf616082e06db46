"""A URL of the app that a visitor has sent it is the visitor's data, and must come back as it is.

In JSON such a URL looks like a link that the app has built from `Host`. But visitors get those
links translated, so one that arrives with localhost in it was written by somebody who meant that.
"""

import itertools
import re
from collections import OrderedDict
from urllib.parse import unquote_to_bytes

MAX_URLS = 50_000
MAX_URLS_OF_A_REQUEST = 1000
PATH = rb"[\w.~/?=%\\-]{0,96}"
"""Matches enough of a URL's path and query to tell it from others, in JSON or in a form."""
_PLAIN_START = re.compile(rb"[\w.~/?=-]{0,32}")
_OVERLAP_BYTES = 128


class SentUrls:
    """Remembers the latest such URLs of all previews."""

    def __init__(self) -> None:
        self._latest: OrderedDict[tuple[bytes, bytes], None] = OrderedDict()

    def add(self, preview: bytes, path: bytes) -> None:
        self._latest[key := (preview, _plain(path))] = None
        self._latest.move_to_end(key)
        if len(self._latest) > MAX_URLS:
            self._latest.popitem(last=False)

    def has(self, preview: bytes, path: bytes) -> bool:
        return (preview, _plain(path)) in self._latest


class UrlFinder:
    """Adds the URLs in one request, which may arrive in pieces that are cut anywhere."""

    def __init__(self, sent: SentUrls, preview: bytes, host: bytes) -> None:
        self._sent, self._preview = sent, preview
        self._name = host.partition(b":")[0]
        address = re.escape(host).replace(b":", b"(?::|%3[Aa])")
        self._url = re.compile(rb"%s(?=\\?/|%%2[Ff])(%s)" % (address, PATH))
        self._tail = b""
        self._left = MAX_URLS_OF_A_REQUEST

    def feed(self, piece: bytes) -> None:
        """Take the next piece. A newline marks the end of the target, and of the body."""
        text = self._tail + piece
        self._tail = text[-_OVERLAP_BYTES:]
        if self._name not in text:
            return
        seen = len(text) - len(piece)
        whole = (each for each in self._url.finditer(text) if seen <= each.end() < len(text))
        for found in itertools.islice(whole, self._left):
            self._sent.add(self._preview, found[1])
            self._left -= 1


def _plain(path: bytes) -> bytes:
    """Return the start of a path, up to the first character that encoders disagree on."""
    start = _PLAIN_START.match(unquote_to_bytes(path.replace(b"\\/", b"/")))
    return start[0] if start else b""
