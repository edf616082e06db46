"""Decides which server to call, and with which token."""

import os
import sys
from collections.abc import Callable
from typing import final

from pinfold.model.errors import (
    AuthenticationError,
    CapacityError,
    InvalidRequestError,
    UnavailableError,
)
from pinfold.model.home import current_home, find_server, token_path
from pinfold.sdk.transport.backends.origin import Origin
from pinfold.sdk.transport.contexts import LOCAL, Endpoint, load_contexts
from pinfold.sdk.values import Duration, seconds


@final
class Client:
    """Names a server, as the `client` of any sync or async static method. It needs no closing.

    The server is the first of: `url` or `context`, PINFOLD_URL, PINFOLD_CONTEXT, the running server
    of PINFOLD_HOME, the current context, and the local server. The SDK never starts one. `token`
    defaults to PINFOLD_TOKEN, unless that is for another URL, and then to the one that
    `pinfold login` or `pinfold setup` left for that same server.

    HTTP_PROXY, HTTPS_PROXY and NO_PROXY apply, except to this machine. TLS trusts the system's
    authorities, or SSL_CERT_FILE, and also those in PINFOLD_CA_FILE.

    A call is repeated only if the server did not act on it, or if that is harmless. Retries end
    after `retry_for` without progress, and at once if the server has never answered this client.
    A call times out after 5 minutes of silence, or 15 for a create with a source or an engine,
    unless it waits for a command, an image, an import, a diff or `gc`.
    """

    def __init__(
        self,
        *,
        url: str | None = None,
        token: str | None = None,
        context: str | None = None,
        retry_for: Duration = 30,
    ) -> None:
        if url and context:
            raise InvalidRequestError("Give url or context, not both.")
        self._origin, found = _of_context(context) if context else _of_environment(url, token)
        token = token or found
        self._token = _checked(token) if token else None
        self._home = current_home()
        self._retry_seconds = seconds(retry_for, "retry_for")
        self._has_answered = False
        self._on_busy: Callable[[CapacityError], None] = lambda error: None
        """Called before the client sleeps to retry a 429. It may raise to give up."""

    @property
    def url(self) -> str:
        """The server's origin. Raises `UnavailableError` if it is the local one and not running."""
        return str(self._origin or self._local_origin())

    def __repr__(self) -> str:
        return f"<Client of {self._origin or self._home}>"

    def _endpoint(self) -> Endpoint:
        """Find the server and the token for one request: a local server may have died or moved."""
        if self._origin is None:
            return Endpoint(self._local_origin(), self._token or self._local_token())
        if self._token:
            return Endpoint(self._origin, self._token)
        local = find_server(self._home)
        if local and Origin.parse(local.url) == self._origin:
            return Endpoint(self._origin, self._local_token())
        if self._has_answered:
            raise UnavailableError(f"The server at {self._origin} is no longer running.")
        raise AuthenticationError(
            f"There is no token for {self._origin}. Set PINFOLD_TOKEN, or use `pinfold login`. "
            "`pinfold token create` on the server's machine makes one."
        )

    def _local_origin(self) -> Origin:
        if local := find_server(self._home):
            return Origin.parse(local.url)
        raise UnavailableError(
            f"No server is running for {self._home}. Start it with `pinfold server start`, "
            "or use one elsewhere with `pinfold login URL`."
        )

    def _local_token(self) -> str:
        if sys.platform == "win32":
            raise AuthenticationError("Set PINFOLD_TOKEN.")
        path = token_path(self._home, os.getuid())
        try:
            return _checked(path.read_text("ascii", "replace"))
        except OSError as error:
            raise AuthenticationError(
                f"Cannot read your token at {path}: {error.strerror}. "
                "Run `pinfold setup`, or set PINFOLD_TOKEN."
            ) from None


def _of_context(name: str) -> tuple[Origin | None, str | None]:
    """Return a context's origin and token. Both are None for the local server."""
    return (None if name == LOCAL else load_contexts().get(name)) or (None, None)


def _of_environment(url: str | None, given_token: str | None) -> tuple[Origin | None, str | None]:
    """Return the origin and token that the environment names, in the order given on `Client`."""
    ambient_url, token = os.environ.get("PINFOLD_URL"), os.environ.get("PINFOLD_TOKEN")
    context = os.environ.get("PINFOLD_CONTEXT")
    if url and given_token:
        return Origin.parse(url), None
    origin, stored = _of_context(context or LOCAL)
    if ambient_url:
        if origin not in (None, Origin.parse(ambient_url)):
            raise InvalidRequestError(
                "PINFOLD_URL and PINFOLD_CONTEXT name different servers. Unset one."
            )
        origin = Origin.parse(ambient_url)
    if url:
        # A token that belongs to another server does not go to this one.
        asked = Origin.parse(url)
        return asked, (token or stored) if origin in (None, asked) else None
    if origin or context or os.environ.get("PINFOLD_HOME"):
        return origin, token or stored
    contexts = load_contexts()
    current = contexts.get(contexts.current)
    if current and token and not given_token:
        raise InvalidRequestError(
            "PINFOLD_TOKEN is set, but not which server it is for. Unset it, or also set "
            f"PINFOLD_URL, or PINFOLD_CONTEXT to {contexts.current} or {LOCAL}."
        )
    return current or (None, token)


def _checked(token: str) -> str:
    # HTTP libraries put an invalid header in their error, which would leak the token.
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise AuthenticationError("The token is blank, or has a character that no token has.")
    return token
