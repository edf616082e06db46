"""This module decides who may see a preview, and makes the pages that explain a refusal."""

import html
import re
from http import HTTPStatus
from urllib.parse import unquote

from pinfold.control.plane import ControlPlane
from pinfold.model.records import Sandbox

Headers = list[tuple[bytes, bytes]]

TOKEN_HEADER = b"x-pinfold-preview-token"
TOKEN_NAME = "pinfold_token"
"""The name of a preview token in a link's query, and then in the cookie that the link sets."""
_STYLE = (
    ":root{color-scheme:light dark}body{font:16px/1.5 system-ui;max-width:36em;margin:15vh auto;"
    "padding:0 1em}h1{font-size:1.3em}code{font-size:.9em}"
)


class PageError(Exception):
    """This error is a page to show in place of a preview. `text` may have `code` in backticks."""

    def __init__(self, status: int, title: str, text: str, headers: Headers | None = None) -> None:
        self.status = HTTPStatus(status)
        paragraph = re.sub("`(.*?)`", r"<code>\1</code>", html.escape(text))
        self.body = (
            '<!doctype html><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{html.escape(title)}</title><style>{_STYLE}</style>\n"
            f"<h1>{html.escape(title)}</h1>\n<p>{paragraph}</p>\n"
        ).encode()
        self.headers = [
            (b"content-type", b"text/html; charset=utf-8"),
            (b"content-length", b"%d" % len(self.body)),
            (b"content-security-policy", b"default-src 'none'; style-src 'unsafe-inline'"),
            (b"cache-control", b"no-store"),
            (b"connection", b"close"),
            *(headers or ()),
        ]


def admit(
    plane: ControlPlane, sandbox: Sandbox, target: bytes, headers: Headers, *, secure: bool
) -> tuple[bytes, Headers]:
    """Return a request's target and headers without the token, or raise PageError instead."""
    offered = [value for name, value in headers if name.lower() == TOKEN_HEADER]
    passed = []
    for name, value in headers:
        if name.lower() == b"cookie":
            others, tokens = _without_token(value, b";")
            offered += tokens
            passed += [(name, others)] if others else []
        elif name.lower() != TOKEN_HEADER:
            passed.append((name, value))
    if not sandbox.config.private_previews:
        return target, passed

    path, _, query = target.partition(b"?")
    rest, linked = _without_token(query, b"&")
    query = b"?" + rest if rest else b""
    for token in linked or offered:
        if not plane.previews.admits(sandbox, unquote(token), plane.tokens.is_revoked):
            continue
        if not linked:
            return target, passed
        # A page could read a token in its URL. A WebSocket has no page, and follows no redirect.
        if (b"upgrade", b"websocket") in [(name.lower(), value.lower()) for name, value in headers]:
            return path + query, passed
        cookie = f"{TOKEN_NAME}={unquote(token)}; Path=/; HttpOnly; SameSite=Lax"
        # The path gets exactly one leading slash, or the browser would take it for another host.
        location = b"/" + path.lstrip(b"/\\") + query
        onward = [(b"set-cookie", (cookie + "; Secure" * secure).encode()), (b"location", location)]
        advice = (
            "Your browser should move on by itself. "
            "A client that keeps no cookies can send the token as `X-Pinfold-Preview-Token`."
        )
        raise PageError(307, "Signed in", advice, onward)
    raise PageError(
        401,
        "This preview is private",
        "Open it by a link with a current token. `pinfold preview NAME` prints one.",
    )


def _without_token(pairs: bytes, separator: bytes) -> tuple[bytes, list[bytes]]:
    prefix, parts = f"{TOKEN_NAME}=".encode(), pairs.split(separator)
    tokens = [p.strip().removeprefix(prefix) for p in parts if p.strip().startswith(prefix)]
    others = [part for part in parts if not part.strip().startswith(prefix)]
    return separator.join(others).strip(), tokens
