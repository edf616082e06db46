"""Decides whether a Dockerfile may have the server pull an image.

The server pulls from outside every sandbox, and a Dockerfile may be hostile. So it may name only a
registry that its own steps could reach, or one that the operator has listed.
"""

import asyncio
import contextlib
import ipaddress
import socket

from pinfold.control.network.egress import allows
from pinfold.control.settings import Settings
from pinfold.host.images.registry import Reference
from pinfold.host.network import NetworkOptions
from pinfold.host.network.gateway.guard import Guard
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address, as_address, host_name, split_port
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import InvalidRequestError

_DOCKER_HUB = "docker.io"
_HTTPS = 443


async def require_pullable(reference: str, policy: Policy, settings: Settings) -> None:
    """Refuse a pull that the build's policy, or the guard of private addresses, rules out."""
    registry = Reference.parse(reference).registry or _DOCKER_HUB
    host, port = split_port(registry.lower())

    def refusal(why: str, fix: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"There is no image {reference!r} here, and {why}. Get it first with "
            f"`pinfold image pull {reference}`, or {fix}.",
            code="pull_refused",
        )

    if not allows(policy, host):
        raise refusal(f"the build's network policy does not allow {host}", "allow that")
    addresses = await _addresses(host)
    denied = [ipaddress.ip_network(each) for each in policy.denied_cidrs]
    if any(address in each for address in addresses for each in denied):
        raise refusal(f"the build's network policy denies the address of {host}", "permit that")
    if registry in settings.images.insecure_registries:
        return
    network = settings.network
    with contextlib.closing(Guard()) as guard:
        guard.apply(NetworkOptions(exceptions=network.exceptions, guarded_cidrs=network.guarded))
        try:
            for address in addresses:
                guard.check(host_name(host), address, port or _HTTPS)
        except RefusedError:
            raise refusal(
                "a Dockerfile may not pull from a private address",
                f"add {host}:{port or _HTTPS} to network.exceptions in config.toml",
            ) from None


async def _addresses(host: str) -> list[Address]:
    """Look a host up. With no answer, as behind a proxy, the pull succeeds or fails by itself."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := as_address(str(place[0])))]
