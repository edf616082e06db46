"""This module opens the server's sockets, and by default refuses plain HTTP off loopback."""

import contextlib
import os
import socket
import ssl
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pinfold.control.settings import Settings, settings_path
from pinfold.control.settings.oidc_rules import is_loopback
from pinfold.model.errors import UnavailableError
from pinfold.model.units import KIB
from pinfold.server.process.certificates import Certificate

_UNSENT_BYTES = 256 * KIB
"""The most that the kernel queues for a client that does not read. Its default is megabytes."""
_OR_ALLOW = "or set server.allow_plain_http = true (`pinfold serve --allow-plain-http`)"


class Listener(NamedTuple):
    """A listener is a bound socket, with its TLS context if it is encrypted."""

    socket: socket.socket
    tls: ssl.SSLContext | None


@dataclass(frozen=True, slots=True)
class Listeners:
    """These are the sockets that the server binds as it starts: for the API and for previews."""

    plain: Listener
    """The API's plain HTTP listener, so that this machine's own clients need no certificate."""
    secure: Listener | None
    wildcard: Listener | None
    preview_port: int

    @property
    def local_url(self) -> str:
        host, port = self.plain.socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def encryption(settings: Settings) -> dict[str, ssl.SSLContext]:
    """Load each settings section's TLS context. Refuse plain HTTP that nobody has allowed."""
    api, previews = settings.server, settings.previews
    if not api.allow_plain_http:
        if not api.is_loopback:
            raise UnavailableError(
                f"server.host is {api.host}, where tokens would cross the network unencrypted. "
                f"Keep it on loopback and add [tls] or a proxy, {_OR_ALLOW}."
            )
        if previews.url and not previews.certificate and not is_loopback(previews.host):
            raise UnavailableError(
                f"previews.host is {previews.host}, where previews and their tokens would cross "
                "the network unencrypted. Set previews.certificate and previews.key, keep it on "
                f"loopback behind a proxy, {_OR_ALLOW}."
            )
    return {
        section: Certificate(section, each.certificate, each.key).context
        for section, each in (("tls", settings.tls), ("previews", previews))
        if each.certificate and each.key
    }


@contextlib.contextmanager
def listening(home: Path, settings: Settings) -> Iterator[Listeners]:
    api, tls, previews = settings.server, settings.tls, settings.previews
    contexts = encryption(settings)
    with contextlib.ExitStack() as stack:

        def listen(section: str, host: str, port: int) -> Listener:
            bound = stack.enter_context(_bind(home, section, host, port))
            return Listener(bound, contexts.get(section))

        plain = listen("server", api.host, api.port)
        secure = listen("tls", tls.host, tls.port) if tls.certificate else None
        # Loopback previews can reuse the API's port, unless the API may listen on every address.
        shares = api.is_loopback and not previews.url
        port = previews.port or plain.socket.getsockname()[1] + (not shares)
        wildcard = listen("previews", previews.host, port) if previews.url else None
        yield Listeners(plain, secure, wildcard, port)


def _bind(home: Path, section: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        bound = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {host} port {port}: "
            f"{os.strerror(error.errno) if error.errno and error.errno > 0 else error}. "
            f"Change {section}.host or {section}.port in {settings_path(home)}."
        ) from None
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return bound
