"""Says where a server is and how to get there, in one place so that both backends agree."""

import ipaddress
import os
import socket
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from pinfold.model.errors import InvalidRequestError

if TYPE_CHECKING:
    import ssl

_DEFAULT_PORTS = {"http": 80, "https": 443}
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)
"""These X509_V_ERR codes of OpenSSL mean that the certificate's issuer is not trusted."""

WEBSOCKET_OPEN_SECONDS = 30.0
SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # A wait for a command has no timeout, so the kernel has to notice a server that vanished.
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
        if hasattr(socket, name)
    ),
]


class Origin(NamedTuple):
    """An origin is the scheme, host and port of a server."""

    scheme: str
    host: str
    port: int

    @classmethod
    def parse(cls, url: str) -> "Origin":
        try:
            parts = urlsplit(url.strip())
            host = _in_ascii(parts.hostname or "")
            extras = parts.path.strip("/") or parts.query or "@" in parts.netloc
            default_port = _DEFAULT_PORTS[parts.scheme]
            if host and host.isprintable() and " " not in host and not extras:
                return cls(parts.scheme, host, parts.port or default_port)
        except (ValueError, KeyError):
            pass
        # The URL is not quoted: a token pasted into the wrong variable would be shown.
        raise InvalidRequestError(
            "The server's URL (PINFOLD_URL) must look like http://HOST:PORT or https://HOST, "
            "with no path or password."
        )

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def authority(self) -> str:
        port = "" if self.port == _DEFAULT_PORTS[self.scheme] else f":{self.port}"
        return self.bracketed_host + port

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    def proxy(self) -> SplitResult | None:
        """Return the environment's HTTP proxy for this origin, or None, as for this machine."""
        if self._is_this_machine():
            return None
        from urllib.request import getproxies, proxy_bypass

        url = getproxies().get(self.scheme)
        if not url or proxy_bypass(f"{self.host}:{self.port}") or self._is_own_address():
            return None
        try:
            proxy = urlsplit(url if "://" in url else f"http://{url}")
            if proxy.scheme == "http" and proxy.hostname and proxy.port != 0:
                return proxy
        except ValueError:
            pass
        raise InvalidRequestError(
            f"{self.scheme.upper()}_PROXY must look like http://HOST:PORT. "
            f"Change it, or add {self.host} to NO_PROXY."
        )

    def _is_this_machine(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        address = getattr(address, "ipv4_mapped", None) or address
        return address.is_loopback or address.is_unspecified

    def _is_own_address(self) -> bool:
        """Tell whether the host is an address of this machine, without sending anything."""
        try:
            family, kind, _, _, address = socket.getaddrinfo(
                self.host, self.port, type=socket.SOCK_DGRAM, flags=socket.AI_NUMERICHOST
            )[0]
            with socket.socket(family, kind) as unused:
                unused.connect(address)
                return bool(unused.getsockname()[0] == address[0])
        except OSError:
            return False


def _in_ascii(host: str) -> str:
    """Encode a host's name. An IPv4 address goes without the codec, which is slow to load."""
    try:
        return str(ipaddress.IPv4Address(host))
    except ValueError:
        return host.encode("idna").decode()


@cache
def tls_context() -> "ssl.SSLContext":
    """Build a TLS context that trusts the system's CAs, or SSL_CERT_FILE, and PINFOLD_CA_FILE.

    The context is slow to make, so only https asks for it.
    """
    import ssl

    context = ssl.create_default_context()
    if path := os.environ.get("PINFOLD_CA_FILE"):
        try:
            context.load_verify_locations(os.path.expanduser(path))
        except OSError as error:
            cause = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise InvalidRequestError(
                f"PINFOLD_CA_FILE is {path}: {cause}. Name the CA's certificate, as PEM."
            ) from None
    return context


def websocket_options(origin: Origin, target: str) -> dict[str, Any]:
    """Return the arguments that every `connect` of the websockets library needs, sync or async."""
    import logging

    proxy = origin.proxy()
    return {
        "uri": f"ws{str(origin).removeprefix('http')}{target}",
        "user_agent_header": "pinfold",
        "ssl": tls_context() if origin.scheme == "https" else None,
        "proxy": proxy.geturl() if proxy else None,
        "compression": None,
        "open_timeout": WEBSOCKET_OPEN_SECONDS,
        "max_queue": 4,
        # At its debug level, websockets logs the token and all that is carried.
        "logger": logging.Logger(__name__, logging.CRITICAL),
    }


def connect_failure(error: BaseException) -> str:
    """Describe a failure to connect, adding advice for common TLS errors."""
    import ssl

    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        fix = ". If a private CA issued it, set PINFOLD_CA_FILE to that CA's certificate"
        advice = fix if cause.verify_code in _UNKNOWN_ISSUER else ""
        return f"its certificate was refused ({cause.verify_message.rstrip('.')}){advice}"
    if getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "that port does not speak TLS. Use the server's tls.port, or its proxy's"
    return getattr(error, "strerror", None) or str(error) or "timed out"
