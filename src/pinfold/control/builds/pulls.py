"""Decides whether a Dockerfile may have the server pull an image.

A Dockerfile may be hostile, so it may name only a registry that its own steps could reach. That
registry may be hostile too, and can send the pull on to any address, by a redirect or as the place
to log in. So the pull goes through the gateway, which guards each connection.
"""

import asyncio
import contextlib
import functools
import ipaddress
import socket
from collections.abc import AsyncIterator

from pinfold.control.network.egress import allows
from pinfold.control.settings import Settings
from pinfold.host.images.registry import Reference
from pinfold.host.images.tools import ToolError, Wiring
from pinfold.host.network import Network, NetworkOptions, SessionNetwork
from pinfold.host.network.gateway.guard import Guard
from pinfold.host.network.gateway.verdicts import RefusedError
from pinfold.host.network.patterns import Address, as_address, host_name, split_port
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import new_id

_DOCKER_HUB = "docker.io"
_HTTPS = 443


async def wiring_for_pull(
    reference: str, policy: Policy, settings: Settings, gateway: Network
) -> Wiring | None:
    """Refuse a pull that the build's policy rules out, or return the network that it is to have.

    That is None, for the server's own, if the operator has listed the registry as insecure or as
    an exception on loopback.
    """
    parsed = Reference.parse(reference)
    registry = parsed.registry or _DOCKER_HUB
    host, port = split_port(registry.lower())

    def refusal(why: str, fix: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"There is no image {reference!r} here, and {why}. Get it first with "
            f"`pinfold image pull {reference}`, or {fix}.",
            code="pull_refused",
        )

    if not allows(policy, host):
        raise refusal(f"the build's network policy does not allow {host}", "allow that")
    if not parsed.may_skip_tls(settings.images.insecure_registries):
        return functools.partial(_through_gateway, gateway, reference, policy)
    addresses = await _addresses(host)
    denied = [ipaddress.ip_network(each) for each in policy.denied_cidrs]
    if any(address in each for address in addresses for each in denied):
        raise refusal(f"the build's network policy denies the address of {host}", "permit that")
    if registry in settings.images.insecure_registries:
        return None
    if not addresses:
        raise refusal(f"{host} has no address", "correct the name")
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
    return None


@contextlib.asynccontextmanager
async def _through_gateway(
    gateway: Network, reference: str, policy: Policy, pid: int
) -> AsyncIterator[None]:
    # Registries keep their logins and their layers on other hosts, which no policy would list.
    public = Policy("allow-all", denied_cidrs=policy.denied_cidrs)
    name = new_id("pull")
    try:
        await gateway.attach(name, pid)
        await gateway.configure(name, SessionNetwork(public))
        yield
    except ToolError:
        for each in await gateway.connections(name):
            if each.verdict in ("denied", "blocked"):
                raise InvalidRequestError(
                    f"The pull of {reference} was refused. {each.detail} Or get the image first "
                    f"with `pinfold image pull {reference}`.",
                    code="pull_refused",
                ) from None
        raise
    finally:
        await gateway.detach(name)


async def _addresses(host: str) -> list[Address]:
    """Look a host up. With no answer, as behind a proxy, the pull succeeds or fails by itself."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := as_address(str(place[0])))]
