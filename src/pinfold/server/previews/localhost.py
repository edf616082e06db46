"""An app sees a visit to its preview as a visit to `http://localhost:PORT`.

Development servers refuse every other host and origin until they are configured. So the preview's
own origin becomes localhost on the way in, and localhost becomes the preview on the way out. No
other origin ever becomes localhost, so the app's defences against other sites still hold. Its
defence against DNS rebinding is replaced by the proxy's, which has checked `Host` by then.
"""

import re
from functools import partial
from urllib.parse import urlsplit

from pinfold.server.previews.admission import Headers
from pinfold.server.previews.links import (
    Links,
    accepted_encodings,
    has_links,
    html_links,
    json_links,
    webpack_links,
)
from pinfold.server.previews.sent_urls import SentUrls, UrlFinder

ORIGIN_HEADER = b"X-Pinfold-Preview-Origin"
FOREIGN = b"http://foreign.invalid"
"""Stands for a page that really is at the app's address, but on the visitor's machine."""
_LOOPBACK = rb"(?:localhost|127\.0\.0\.1|\[::1\]|0\.0\.0\.0)"
_FORWARDING = re.compile(
    rb"forwarded|x-forwarded-(?:host|port|proto|protocol|scheme|server|ssl)|x-scheme|"
    + ORIGIN_HEADER.lower()
)
"""Frameworks prefer these headers to `Host`, and would find them at odds with `Origin`."""
_URL_START = rb"""(?:^|(?<=[\s<,"'])|(?<=[;\s]url=))"""
"""A URL in another's query is left alone: OAuth compares it with what the app sends later."""
_NEEDS_SECURE = (b"samesite=none", b"partitioned")


class Localhost:
    """Translates one request to localhost, and its response back."""

    def __init__(self, origin: str, port: int, request: Headers, sent: SentUrls) -> None:
        """Prepare for a request with these headers, to `port` by way of the preview at `origin`."""
        self._origin = origin.encode()
        self._request = request
        self._port_number = port
        self._port = b"" if port == 80 else b":%d" % port
        port_pattern = b"(?::80)?" if port == 80 else self._port
        self._address = rb"//%s%s(?![\w.:@-])" % (_LOOPBACK, port_pattern)
        self._visitor = _first(request, b"origin")
        # Some apps compare only the names of Host and Origin, so these two must differ.
        is_neighbour = re.fullmatch(rb"(?i)https?://localhost(:\d+)?", self._visitor)
        self._host = (b"127.0.0.1" if is_neighbour else b"localhost") + self._port
        self._was_sent = partial(sent.has, self._origin)
        self.note_sent = UrlFinder(sent, self._origin, self._host).feed
        """Takes each piece of the request's target and body."""

    def request_headers(self) -> Headers:
        passed = []
        for name, value in self._request:
            match name.lower().replace(b"_", b"-"):
                case b"host":
                    passed.append((name, self._host))
                case b"origin" | b"referer" | b"destination":
                    passed.append((name, self._inward(value)))
                case b"accept-encoding":
                    destination = _first(self._request, b"sec-fetch-dest")
                    passed.append((name, accepted_encodings(value, destination)))
                case other if not _FORWARDING.fullmatch(other):
                    passed.append((name, value))
        return [*passed, (ORIGIN_HEADER, self._origin)]

    def response_headers(self, headers: Headers) -> Headers:
        passed = []
        for name, value in headers:
            match name.lower():
                case b"set-cookie":
                    passed.append((name, self._cookie(value)))
                case b"access-control-allow-origin" if (
                    value == FOREIGN == self._inward(self._visitor)
                ):
                    passed.append((name, self._visitor))
                case _:
                    passed.append((name, self._outward(value)))
        return passed

    def links(self, headers: Headers) -> Links | None:
        """Return what translates the body of a response with these headers, if it needs that."""
        kind = has_links(headers)
        if kind == "script":
            return webpack_links(self._port_number)
        if kind == "json":
            return json_links(self._host, self._moved, self._was_sent)
        return html_links(self._address, self._port, self._moved) if kind else None

    def _inward(self, url: bytes) -> bytes:
        """Return a URL of the visitor's as the app should see it."""
        if url == self._origin or url.startswith(self._origin + b"/"):
            return b"http://" + self._host + url.removeprefix(self._origin)
        return re.sub(rb"(?i)^https?:" + self._address, FOREIGN, url)

    def _outward(self, value: bytes) -> bytes:
        """Return a header's value with each URL of the app itself leading to the preview."""
        url = rb"(?i)%s((?:https?|wss?):)?%s" % (_URL_START, self._address)
        return re.sub(url, lambda found: self._moved(found[1] or b""), value)

    def _moved(self, scheme: bytes) -> bytes:
        """Return the preview's origin, to replace a URL that had this scheme."""
        is_websocket = scheme.lower().startswith(b"ws")
        return b"ws" + self._origin.removeprefix(b"http") if is_websocket else self._origin

    def _cookie(self, cookie: bytes) -> bytes:
        """Return a cookie for localhost in a form that a client accepts from the preview."""
        pair, *attributes = cookie.split(b";")
        kept = {re.sub(rb"\s", b"", each).lower(): each for each in attributes}
        for key in [key for key in kept if re.fullmatch(rb"domain=\.?" + _LOOPBACK, key)]:
            del kept[key]
        if self._origin.startswith(b"https:"):
            # The app would have added it, had it known of the TLS.
            kept.setdefault(b"secure", b" Secure")
        elif not pair.lower().startswith((b"__secure-", b"__host-")):
            # Browsers take a Secure cookie over plain HTTP only from loopback, and Python never.
            is_loopback = re.fullmatch(rb"127[\d.]+", urlsplit(self._origin).hostname or b"")
            if not (is_loopback and kept.keys() & _NEEDS_SECURE):
                for key in (b"secure", *_NEEDS_SECURE):
                    kept.pop(key, None)
        return b";".join([pair, *kept.values()])


def _first(headers: Headers, wanted: bytes) -> bytes:
    return next((value for name, value in headers if name.lower() == wanted), b"")
