"""This module works out the address at which a caller can reach the server with a WebSocket."""

import re

from starlette.requests import HTTPConnection

from pinfold.control.settings.oidc_rules import is_loopback
from pinfold.model.errors import InvalidRequestError

_AUTHORITY = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", re.ASCII)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")


def websocket_origin(request: HTTPConnection, public_url: str | None) -> str:
    """Return `ws[s]://HOST`. Forged proxy headers are harmless: only their sender sees the URL."""
    if public_url and not _is_local(request):
        return "ws" + public_url.removeprefix("http")
    host = _forwarded(request, "host") or request.headers.get("host", "")
    if not _AUTHORITY.fullmatch(host):
        raise InvalidRequestError("Host: is not a host and port. Check the proxy's headers.")
    scheme = _forwarded(request, "proto").lower() or request.scope["scheme"]
    return f"{'wss' if scheme in ('https', 'wss') else 'ws'}://{host}"


def _is_local(request: HTTPConnection) -> bool:
    """Return whether a call is local or tunnelled, in which case `public_url` may not work."""
    found = _AUTHORITY.fullmatch(request.headers.get("host", ""))
    proxied = any(name in request.headers for name in _PROXY_HEADERS)
    return bool(found and is_loopback(found[1].strip("[]")) and not proxied)


def _forwarded(request: HTTPConnection, key: str) -> str:
    first = request.headers.get("forwarded", "").partition(",")[0]
    found = re.search(rf'(?:^|;)\s*{key}="?([^";]+)', first, re.IGNORECASE)
    value = found[1] if found else request.headers.get(f"x-forwarded-{key}", "")
    return value.partition(",")[0].strip()
