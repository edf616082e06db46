"""The absolute links in what an app generates are made to lead to its preview.

Laravel, Starlette, Gradio and many others build links from `Host`, which says localhost. Only a
quoted URL of the app itself is changed, in generated HTML or JSON. Prose that mentions the address,
a form's values and every file stay as they are, since they may be the user's data. In a script,
only the address that webpack-dev-server gives its client for hot reload is changed.
"""

import re
from collections.abc import Callable
from typing import Literal

from pinfold.server.previews.admission import Headers
from pinfold.server.previews.sent_urls import PATH

Kind = Literal["html", "json", "script"]

_ASSETS = (b"style", b"font", b"image", b"audio", b"video", b"worker")
_SIGNS_OF_A_FILE = (
    b"last-modified",
    b"content-disposition",
    b"content-range",
    b"content-digest",
    b"content-md5",
)
_WEBPACK_SOCKET = rb"""(?<=["'])\?protocol=ws%%3A&hostname=[\w.%%-]{1,64}&port=%d(?=&pathname=)"""
_PAGES_OWN_SOCKET = b"?protocol=auto%3A&hostname=0.0.0.0&port=0"
"""Tells webpack's client to take the scheme, host and port from its page."""
_UNFINISHED_URL = re.compile(rb"""(?<=["'])[hw/\\][\w:/\\.\[\]]{0,31}\Z""")
_UNFINISHED_PATH = re.compile(
    _UNFINISHED_URL.pattern + rb"""|(?<=")[a-z:]{0,6}(?:\\?/){2}[\w.]{9}(?::\d{1,5})?%s\Z""" % PATH
)
_UNFINISHED_QUERY = re.compile(rb"""(?<=["'])\?[\w.%&=-]{0,127}\Z""")
_LONGEST_UNFINISHED = 128
_CONTEXT_BYTES = len(b' value="')
"""How far the patterns look behind a link."""


def accepted_encodings(offered: bytes, destination: bytes) -> bytes:
    """Narrow the `Accept-Encoding` of a request with this `Sec-Fetch-Dest` to what can be read.

    Most scripts are large files that pass unread, so they may still be compressed, with gzip.
    """
    if destination in _ASSETS:
        return offered
    return b"gzip" if destination == b"script" and b"gzip" in offered else b"identity"


def has_links(fields: Headers) -> Kind | None:
    """Return the kind of a response with these headers, if its links are to be changed."""
    headers = {name.lower(): value.lower() for name, value in fields}
    varies_by = b",".join(value.lower() for name, value in fields if name.lower() == b"vary")
    if headers.keys() & _SIGNS_OF_A_FILE or b"no-transform" in headers.get(b"cache-control", b""):
        return None
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip()
    encoding = headers.get(b"content-encoding", b"identity")
    if media_type.endswith(b"/javascript") and encoding in (b"identity", b"gzip"):
        return "script"
    if encoding != b"identity":
        return None
    if media_type in (b"text/html", b"application/xhtml+xml", b"text/vnd.turbo-stream.html"):
        # React's server components travel in the page with their lengths, which must stay true.
        return None if b"rsc" in re.split(rb"[\s,]+", varies_by) else "html"
    is_json = media_type.endswith((b"/json", b"+json")) or media_type == b"text/event-stream"
    return "json" if is_json else None


class Links:
    """Changes the links of one body, which may arrive in pieces that are cut anywhere."""

    def __init__(
        self,
        link: bytes,
        moved: Callable[[re.Match[bytes]], bytes],
        clue: bytes,
        unfinished: re.Pattern[bytes],
    ) -> None:
        """Replace each match of the pattern `link`, which always contains the text `clue`.

        `unfinished` finds the end of a piece that the next one may turn into a link.
        """
        self._link = re.compile(link)
        self._moved = moved
        self._clue = clue
        self._unfinished = unfinished
        self._context = b""
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """Return as much of the changed body as is certain by now."""
        text = self._context + self._held + piece
        start = max(len(self._context), len(text) - _LONGEST_UNFINISHED)
        unfinished = self._unfinished.search(text, start)
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return self._changed(text[:cut])

    def finish(self) -> bytes:
        """Return the rest of the body."""
        return self._changed(self._context + self._held)

    def _changed(self, text: bytes) -> bytes:
        """Return what follows the context in `text`, whose end becomes the next context."""
        passed, self._context = len(self._context), text[-_CONTEXT_BYTES:]
        if self._clue in text:  # This search is many times quicker than the pattern's.
            text = self._link.sub(
                lambda found: self._moved(found) if found.start() >= passed else found[0], text
            )
        return text[passed:]


def html_links(address: bytes, port: bytes, moved: Callable[[bytes], bytes]) -> Links:
    """Look for quoted URLs with the pattern `address`, of which every match contains `port`.

    `moved` gives the new origin for a link's scheme.
    """
    link = _quoted_url(b"[\"']", address)
    return Links(link, lambda found: moved(found[1] or b""), port, _UNFINISHED_URL)


def json_links(
    host: bytes, moved: Callable[[bytes], bytes], is_data: Callable[[bytes], bool]
) -> Links:
    """Look for strings that are URLs at `host`, but for those with a path that `is_data`.

    A bare origin is more often data than a link, and so is a host that the app was not told of.
    """
    link = _quoted_url(b'"', b"//" + re.escape(host)) + rb"(?=(?=\\?/)(%s))" % PATH

    def replace(found: re.Match[bytes]) -> bytes:
        return found[0] if is_data(found[2]) else moved(found[1] or b"")

    return Links(link, replace, host, _UNFINISHED_PATH)


def webpack_links(port: int) -> Links:
    """Look for a WebSocket at the app's own port, which webpack-dev-server puts in each bundle."""
    link = _WEBPACK_SOCKET % port
    return Links(link, lambda _: _PAGES_OWN_SOCKET, b"?protocol=ws", _UNFINISHED_QUERY)


def _quoted_url(quote: bytes, address: bytes) -> bytes:
    address = address.replace(b"/", rb"\\?/")  # PHP escapes the slashes in JSON.
    return rb"(?<=%s)(?<!\\.)(?<!\svalue=.)((?:https?|wss?):)?%s" % (quote, address)
