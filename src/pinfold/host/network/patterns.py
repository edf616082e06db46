"""This module parses and normalises domains, address ranges, exceptions and servers."""

import ipaddress
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from pinfold.model.errors import InvalidRequestError

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
Range = ipaddress.IPv4Network | ipaddress.IPv6Network

_LABEL = re.compile(r"[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_PORT = re.compile(r"[0-9]{1,5}")
_LONGEST_NAME = 253


@dataclass(frozen=True, slots=True)
class HostPattern:
    """Describes an exception or no_proxy entry: a domain pattern or range, on one port or all."""

    where: str | Range
    port: int | None

    def __str__(self) -> str:
        if self.port is None:
            return str(self.where)
        bracketed = isinstance(self.where, ipaddress.IPv6Network)
        return f"[{self.where}]:{self.port}" if bracketed else f"{self.where}:{self.port}"


@dataclass(frozen=True, slots=True)
class Proxy:
    """Describes the HTTP proxy through which the operator has the gateway connect."""

    host: str
    port: int
    credentials: str | None = field(repr=False)


def host_name(text: str) -> str | None:
    """Return a name's canonical form, or None for anything else, such as any form of address."""
    name = text.lower().removesuffix(".")
    labels = name.split(".")
    if not text.isascii() or len(name) > _LONGEST_NAME or _NUMBER.fullmatch(labels[-1]):
        return None
    return name if all(map(_LABEL.fullmatch, labels)) else None


def as_address(text: str) -> Address | None:
    """Parse an address. IPv4 mapped into IPv6 comes back as IPv4, since that is where it leads."""
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return (isinstance(address, ipaddress.IPv6Address) and address.ipv4_mapped) or address


def matches(pattern: str, name: str) -> bool:
    wanted, labels = pattern.split("."), name.split(".")
    if len(labels) < len(wanted) or (len(labels) > len(wanted) and wanted[0] != "*"):
        return False
    return all(
        want in ("*", label) for want, label in zip(wanted, labels[-len(wanted) :], strict=True)
    )


def normalise_domain(text: str) -> str:
    """Return a domain pattern in lower-case ASCII with no final dot. Raise if it is invalid."""

    def invalid(cause: str) -> InvalidRequestError:
        # A pasted URL may have a login or a key in it.
        shown = text.rpartition("@")[2].partition("?")[0]
        return InvalidRequestError(f"{shown!r} is not a domain: {cause}.")

    if _as_range(text):
        raise invalid("it is an address. List it among the allowed subnets")
    if "/" in text or ":" in text:
        raise invalid("leave out the scheme, port and path, as in example.com")
    labels = text.removesuffix(".").split(".")
    if any("*" in label and label != "*" for label in labels):
        raise invalid("a * stands for whole labels only, as in *.example.com")
    # IDNA 2003, which Python has, and IDNA 2008, which clients use, give these different names.
    if not set(text).isdisjoint("\u00df\u03c2\u200c\u200d"):
        raise invalid("its ASCII form is ambiguous. Write that form, which starts with xn--")
    try:
        pattern = ".".join(label.encode("idna").decode() for label in labels).lower()
    except UnicodeError:
        pattern = ""
    if pattern.endswith(".") or not host_name(pattern.replace("*", "x")):
        raise invalid("write up to 63 letters, digits, - or _ between dots, as in example.com")
    return pattern


def normalise_cidr(text: str) -> str:
    if not (found := _as_range(text)):
        raise InvalidRequestError(f"{text!r} is not a range. Write one such as 203.0.113.0/24.")
    return str(found)


def normalise_exception(text: str) -> str:
    return str(parse_exception(text))


def parse_exception(text: str) -> HostPattern:
    if whole := _as_range(text):
        return HostPattern(whole, None)
    where, port = split_port(text)
    if port is None:
        raise InvalidRequestError(
            f"{text!r} is not an exception. Write name:port, *.name:port, CIDR or CIDR:port, "
            "with a port from 1 to 65535."
        )
    if found := _as_range(where):
        return HostPattern(found, port)
    pattern = normalise_domain(where)
    if pattern.endswith("*"):
        raise InvalidRequestError(
            f"The exception {text!r} would let anyone's domain lead into your network. "
            "Name a domain that you control, or a CIDR."
        )
    return HostPattern(pattern, port)


def parse_resolver(text: str) -> tuple[str, int]:
    address, port = split_port(text)
    if not as_address(address):
        raise InvalidRequestError(f"{text!r} is not a resolver. Write address or address:port.")
    return address, port or 53


def parse_proxy(url: str) -> Proxy:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme == "http" and parts.hostname:
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
            return Proxy(parts.hostname, parts.port or 80, login if parts.username else None)
    except ValueError:
        pass
    # The URL is not quoted, since it may hold a password.
    raise InvalidRequestError("Write the upstream proxy as http://[user:password@]host:port.")


def parse_no_proxy(text: str) -> list[HostPattern]:
    """Parse an entry as curl does: a name covers its subdomains, and nonsense covers nothing."""
    where, port = split_port(text.strip())
    if found := _as_range(where):
        return [HostPattern(found, port)]
    if where == "*":
        return [HostPattern(each, port) for each in ("*", ipaddress.IPv4Network("0.0.0.0/0"))]
    name = host_name(where.lstrip("*."))
    return [HostPattern(name, port), HostPattern(f"*.{name}", port)] if name else []


def split_port(text: str) -> tuple[str, int | None]:
    host, _, port = text.rpartition(":")
    if _PORT.fullmatch(port) and 0 < int(port) < 65536 and (":" not in host or "]" in host):
        return host.strip("[]"), int(port)
    return text.strip("[]"), None


def _as_range(text: str) -> Range | None:
    try:
        return ipaddress.ip_network(text, strict=False)
    except ValueError:
        return None
