"""Finds the machine's package mirrors, proxy and CAs, for `pinfold setup` to give to sandboxes."""

import dataclasses
import os
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from pinfold.host.network import HOST_ALIAS
from pinfold.host.network.gateway.guard import Guard
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import as_address, parse_proxy
from pinfold.host.network.survey import survey
from pinfold.model.egress.policy import HostNetwork, Mirror
from pinfold.model.errors import InvalidRequestError

_MAX_EXTRA_CAS = 40
_WEB_PORTS = {"http": 80, "https": 443}


def survey_host_network(user_home: Path) -> tuple[HostNetwork, list[str]]:
    """Return what sandboxes should use, and warnings about what they cannot."""
    found, warnings = survey(os.environ, user_home), []
    try:
        if found.proxy:
            parse_proxy(found.proxy)
    except InvalidRequestError:
        warnings.append("HTTPS_PROXY is not an http:// proxy, so sandboxes connect directly.")
        found = dataclasses.replace(found, proxy=None)
    if len(found.extra_cas) > _MAX_EXTRA_CAS:
        warnings.append(f"Only the first {_MAX_EXTRA_CAS} of this machine's extra CAs are used.")
    for mirror in found.mirrors:
        if mirror.authorization and not mirror.url.startswith("https:"):
            warnings.append(f"The login for {mirror.url} is not used, since that is not HTTPS.")
    mirrors = tuple(map(_as_seen_from_inside, found.mirrors))
    found = dataclasses.replace(found, mirrors=mirrors, extra_cas=found.extra_cas[:_MAX_EXTRA_CAS])
    places = [urlsplit(mirror.url) for mirror in mirrors]
    ports = [(each.hostname or "", each.port or _WEB_PORTS[each.scheme]) for each in places]
    return with_exceptions(found, ports), warnings


def with_exceptions(found: HostNetwork, places: Iterable[tuple[str, int]]) -> HostNetwork:
    """Add an exception for each host and port that the private-address guard would refuse."""
    guard, exceptions = Guard(), dict.fromkeys(found.exceptions)
    for host, port in places:
        if host == HOST_ALIAS or any(_is_guarded(guard, each, port) for each in _addresses(host)):
            exceptions[f"[{host}]:{port}" if ":" in host else f"{host}:{port}"] = None
    return dataclasses.replace(found, exceptions=tuple(exceptions))


def describe(found: HostNetwork) -> Iterator[str]:
    for mirror in found.mirrors:
        login = ", with its login added outside the sandbox" if mirror.authorization else ""
        yield f"Sandboxes use this machine's {mirror.kind} source, {mirror.url}{login}."
    if found.proxy:
        proxy = parse_proxy(found.proxy)
        yield f"Their traffic goes through the proxy at {proxy.host}:{proxy.port}."
    if found.extra_cas:
        yield f"They trust this machine's extra certificate authorities ({len(found.extra_cas)})."
    for exception in found.exceptions:
        yield f"Added an exception: sandboxes may reach {exception}, although it is private."


def _as_seen_from_inside(mirror: Mirror) -> Mirror:
    """Rewrite a loopback mirror's URL to the host's alias, since a sandbox has its own loopback."""
    url = urlsplit(mirror.url)
    address = as_address(url.hostname or "")
    if url.hostname != "localhost" and not (address and address.is_loopback):
        return mirror
    moved = url._replace(netloc=HOST_ALIAS + (f":{url.port}" if url.port else ""))
    return dataclasses.replace(mirror, url=moved.geturl())


def _addresses(host: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return []


def _is_guarded(guard: Guard, text: str, port: int) -> bool:
    try:
        if address := as_address(text):
            guard.check(None, address, port)
    except RefusedError:
        return True
    return False
