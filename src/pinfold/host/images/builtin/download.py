"""Downloads the files that layers are made from, with the machine's proxy and CAs.

The calls block, so they run in the processes that `run_tool` starts.
"""

import hashlib
import http.client
import time
import urllib.error
import urllib.request
from collections.abc import Mapping

_PAUSES_SECONDS = (1, 2, 4, 8)
_LONGEST_PAUSE_SECONDS = 60
_STALL_SECONDS = 30


class DownloadError(Exception):
    """A file could not be had whole. The text names the file and the cause."""


def download(
    url: str, *, digest: tuple[str, str] | None = None, headers: Mapping[str, str] | None = None
) -> bytes:
    """Return a file's content. `digest` is the name of a hash, and its value in hex."""
    request = urllib.request.Request(url)
    for name, value in (headers or {}).items():
        # A login must not follow a redirect to another host.
        add = request.add_unredirected_header if name == "Authorization" else request.add_header
        add(name, value)
    content = _read_patiently(request)
    if digest and hashlib.new(digest[0], content).hexdigest() != digest[1]:
        raise DownloadError(f"{url} is damaged or forged: its {digest[0]} is not the listed one.")
    return content


def _read_patiently(request: urllib.request.Request) -> bytes:
    pauses = iter(_PAUSES_SECONDS)
    while True:
        try:
            with urllib.request.urlopen(request, timeout=_STALL_SECONDS) as response:
                return bytes(response.read())
        except (OSError, http.client.HTTPException) as error:
            if not _may_pass(error) or (pause := next(pauses, None)) is None:
                raise DownloadError(f"{request.full_url}: {error}") from None
            time.sleep(max(pause, _asked_pause(error)))


def _asked_pause(error: object) -> int:
    asked = (
        error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    )
    return min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 0


def _may_pass(error: object) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code == 429 or error.code >= 500
    if isinstance(error, urllib.error.URLError):
        # No connection was made. A machine without a network should not wait many times over.
        return isinstance(error.reason, ConnectionResetError)
    return isinstance(error, ConnectionResetError | TimeoutError | http.client.HTTPException)
