"""Which server to call, and with which token."""

import os
import sys
from typing import NamedTuple, final

from pinfold.model.errors import AuthenticationError, UnavailableError
from pinfold.model.home import current_home, find_server, token_path
from pinfold.sdk.backends.origin import Origin
from pinfold.sdk.values import Duration, seconds


class Endpoint(NamedTuple):
    origin: Origin
    token: str

    def __repr__(self) -> str:
        return f"Endpoint({self.origin})"


@final
class Client:
    """Names a server, for sync and async calls alike. It holds nothing that needs closing.

    `url` defaults to PINFOLD_URL, and then to the running server of PINFOLD_HOME. `token` defaults
    to PINFOLD_TOKEN, and then, for that local server only, to the token that `pinfold setup` gave
    this user. A call waits up to `retry_for` for a server that is busy or restarting.
    """

    def __init__(
        self, *, url: str | None = None, token: str | None = None, retry_for: Duration = 30
    ) -> None:
        ambient_url = os.environ.get("PINFOLD_URL")
        chosen_url = url or ambient_url
        self._origin = Origin.parse(chosen_url) if chosen_url else None
        # PINFOLD_TOKEN belongs to PINFOLD_URL, and goes to no other server.
        if not token and (not ambient_url or Origin.parse(ambient_url) == self._origin):
            token = os.environ.get("PINFOLD_TOKEN")
        self._token = _checked(token) if token else None
        self._home = current_home()
        self._retry_seconds = seconds(retry_for, "retry_for")
        self._has_answered = False

    @property
    def url(self) -> str:
        """The server's origin. Raises `UnavailableError` if it is the local one and not running."""
        return str(self._origin or self._local_origin())

    def __repr__(self) -> str:
        return f"<Client of {self._origin or self._home}>"

    def _endpoint(self) -> Endpoint:
        """Asked before every request: a local server may have died, or moved to another port."""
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
            f"There is no token for {self._origin}. Set PINFOLD_TOKEN: "
            "`pinfold env` on the server's machine prints one."
        )

    def _local_origin(self) -> Origin:
        if local := find_server(self._home):
            return Origin.parse(local.url)
        raise UnavailableError(
            f"No server is running for {self._home}. Start it with `pinfold server start`, "
            "or set PINFOLD_URL and PINFOLD_TOKEN."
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


def _checked(token: str) -> str:
    # HTTP libraries quote a header that they refuse, so none may get that far.
    token = token.strip()
    if not (token and token.isascii() and token.isprintable()):
        raise AuthenticationError("The token is blank, or has a character that no token has.")
    return token
