"""Stops the requests that `redirect.py` has missed, just before they are written.

It runs in the user's Python, without Pinfold, once a Vercel package is imported. A later client
may change any one mark of its calls, so any mark blocks a call. `node/marks.cjs` does the same.
"""

import base64
import functools
import json
import os
import re
import socket
import ssl
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

_MARKS = {
    name: re.compile(text, re.IGNORECASE)
    for name, text in json.loads((Path(__file__).parents[1] / "marks.json").read_bytes()).items()
}
_METHOD = re.compile(rb"[A-Z]{3,7} [^ ]")
_HEAD = re.compile(r"[A-Z]+ (?:https?://[^/ ]*)?(\S*) HTTP/1\.[01]\r\n(.*?)(?:\r\n\r\n|$)", re.S)
_HOST = re.compile(r"^(?:host|:authority): *(\S+)", re.IGNORECASE | re.MULTILINE)
_CLIENT_MODULE = re.compile(r"vercel[._](?:sandbox|drive)")
_SHORTEST_TOKEN = 16
"""The length of the shortest token that is looked for. A shorter one would turn up by chance."""
_ADVICE = "Upgrade Pinfold, or use an older version of the client"

chosen_hosts: set[str] = set()
"""The servers that the program has named in a client's options."""
_tails: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()
"""What was last written on each connection to Vercel, where a token may have begun."""


class StoppedError(RuntimeError):
    """A request was blocked. It is not an OSError, or HTTP libraries would await a response."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"Pinfold stopped {what}. To use Vercel, open a shell where `pinfold env` has not run."
        )


def guard_sockets() -> None:
    for owner, names in (
        (socket.socket, ("send", "sendall")),
        (ssl.SSLSocket, ("send", "write")),
        (ssl.SSLObject, ("write",)),
    ):
        for name in names:
            setattr(owner, name, _guarded(getattr(owner, name)))


def guard_http2(hpack: Any) -> None:
    """Check HTTP/2 headers as they are encoded, since they reach the socket compressed."""
    encode = hpack.Encoder.encode

    def checked(self: Any, headers: Any, *rest: Any, **options: Any) -> Any:
        pairs = list(headers.items() if isinstance(headers, dict) else headers)
        named = [(_text(name), _text(value)) for name, value, *_ in pairs]
        if path := dict(named).get(":path"):
            _check_request(path, "\n".join(f"{name}: {value}" for name, value in named))
        return encode(self, headers if isinstance(headers, dict) else pairs, *rest, **options)

    hpack.Encoder.encode = checked


def is_vercel(host: str) -> bool:
    return bool(_MARKS["vercelHost"].search(_bare(host)))


def _guarded(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def guarded(self: Any, data: Any, *rest: Any, **options: Any) -> Any:
        _check_bytes(self, data)
        return send(self, data, *rest, **options)

    return guarded


def _check_bytes(connection: Any, data: Any) -> None:
    if _METHOD.match(data) and (head := _HEAD.match(_text(data))):
        _check_request(*head.groups())
    host = getattr(connection, "server_hostname", None)
    if host and is_vercel(host):
        text = _tails.get(connection, "") + _text(data)
        _tails[connection] = text[-max(128, len(os.environ.get("PINFOLD_TOKEN", ""))) :]
        if _holds_token(text):
            raise _leak(host)


def _check_request(path: str, headers: str) -> None:
    host = _bare(found[1]) if (found := _HOST.search(headers)) else ""
    at_vercel = is_vercel(host)
    if not at_vercel and _is_ours(host):
        return
    head = _decoded(f"{path}\n{headers}")
    has_token, has_path = _holds_token(head), bool(_MARKS["sandboxPath"].search(path))
    hints = has_token + has_path + bool(_MARKS["teamQuery"].search(path))
    if at_vercel:
        is_named = has_path or bool(_MARKS["sandboxHost"].search(host))
        is_clients = (is_named and not _MARKS["customersHost"].search(host)) or _client_is_calling()
    else:
        # The client also calls the program's own code, which may fetch its credentials.
        is_clients = hints > 1 or (hints > 0 and _client_is_calling())
    if is_clients or _MARKS["agent"].search(f"\n{headers}"):
        raise StoppedError(
            f"a Sandbox or Drive call to {host}, which it cannot redirect to PINFOLD_URL. {_ADVICE}"
        )
    if _MARKS["placeholder"].search(head):
        raise StoppedError(
            f"a request to {host} that had the placeholder for VERCEL_OIDC_TOKEN as its token"
        )
    if at_vercel and has_token:
        raise _leak(host)


def _leak(host: str) -> StoppedError:
    return StoppedError(f"a request: a Pinfold token must not be sent to {host}")


def _is_ours(host: str) -> bool:
    server = urlsplit(os.environ.get("PINFOLD_URL", "")).hostname
    return host.strip("[]") in (server, *chosen_hosts) or bool(_MARKS["loopback"].search(host))


def _client_is_calling() -> bool:
    frame: Any = sys._getframe()
    while frame and not _CLIENT_MODULE.match(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame is not None


def _holds_token(text: str) -> bool:
    own = os.environ.get("PINFOLD_TOKEN", "")
    return bool(_MARKS["token"].search(text)) or (len(own) >= _SHORTEST_TOKEN and own in text)


def _decoded(text: str, depth: int = 2) -> str:
    """Append to `text` what any JWT or Basic login in it holds, even one inside another."""
    runs = _MARKS["base64"].findall(text) if depth else []
    inner = "\n".join(_text(base64.urlsafe_b64decode(run + "A" * (-len(run) % 4))) for run in runs)
    return f"{text}\n{_decoded(inner, depth - 1)}" if inner else text


def _bare(host: str) -> str:
    return re.sub(r"\.?(:\d+)?$", "", host.lower())


def _text(data: Any) -> str:
    return data if isinstance(data, str) else str(data, "latin-1")
