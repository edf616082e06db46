"""The absolute links in what an app generates are made to lead to its preview.

Laravel, Starlette, Gradio and many others build links from `Host`, which says localhost. Only a
quoted URL of the app itself is changed, in generated HTML or JSON. Prose that mentions the address,
and every file, stays as it is, since it may be the user's data.
"""

import re
from collections.abc import Callable
from typing import Literal

from pinfold.server.previews.admission import Headers

Kind = Literal["html", "json"]

_ASSETS = (b"script", b"style", b"font", b"image", b"audio", b"video", b"worker")
_SIGNS_OF_A_FILE = (
    b"last-modified",
    b"content-disposition",
    b"content-range",
    b"content-digest",
    b"content-md5",
)
_UNFINISHED = re.compile(rb"""\\?["'][\w:/\\.\[\]]{0,32}\Z|\\\Z""")
"""The end of a piece that the next one may turn into a link, or into an escaped quote."""
_LONGEST_UNFINISHED = 34


def may_have_links(destination: bytes) -> bool:
    """Return whether the answer to a request with this `Sec-Fetch-Dest` must be uncompressed."""
    return destination not in _ASSETS


def has_links(fields: Headers) -> Kind | None:
    """Return the kind of a response with these headers, if its links are to be changed."""
    headers = {name.lower(): value.lower() for name, value in fields}
    varies_by = b",".join(value.lower() for name, value in fields if name.lower() == b"vary")
    if (
        headers.keys() & _SIGNS_OF_A_FILE
        or headers.get(b"content-encoding", b"identity") != b"identity"
        or b"no-transform" in headers.get(b"cache-control", b"")
    ):
        return None
    media_type = headers.get(b"content-type", b"").partition(b";")[0].strip()
    if media_type in (b"text/html", b"application/xhtml+xml", b"text/vnd.turbo-stream.html"):
        # React's server components travel in the page with their lengths, which must stay true.
        return None if b"rsc" in re.split(rb"[\s,]+", varies_by) else "html"
    is_json = media_type.endswith((b"/json", b"+json")) or media_type == b"text/event-stream"
    return "json" if is_json else None


class Links:
    """Changes the links of one body, which may arrive in pieces that are cut anywhere."""

    def __init__(
        self, kind: Kind, address: bytes, port: bytes, moved: Callable[[bytes], bytes]
    ) -> None:
        """Look for the pattern `address`, of which every match contains the text `port`.

        `moved` gives the new origin for a link's scheme.
        """
        # PHP escapes the slashes in JSON. A bare origin there is more often data than a link.
        address = address.replace(b"/", rb"\\?/") + (rb"(?=\\?/)" if kind == "json" else b"")
        quote = b'"' if kind == "json" else b"[\"']"
        self._link = re.compile(rb"(%s)(?<!\\.)((?:https?|wss?):)?%s" % (quote, address))
        self._port = port
        self._moved = moved
        self._held = b""

    def feed(self, piece: bytes) -> bytes:
        """Return as much of the changed body as is certain by now."""
        text = self._held + piece
        unfinished = _UNFINISHED.search(text, max(0, len(text) - _LONGEST_UNFINISHED))
        cut = unfinished.start() if unfinished else len(text)
        self._held = text[cut:]
        return self._changed(text[:cut])

    def finish(self) -> bytes:
        """Return the rest of the body."""
        return self._changed(self._held)

    def _changed(self, text: bytes) -> bytes:
        if self._port not in text:  # This search is many times quicker than the pattern's.
            return text
        return self._link.sub(lambda found: found[1] + self._moved(found[2] or b""), text)
