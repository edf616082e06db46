"""Keeps a pull or a push from the server's private networks, unless an operator asked for it.

A registry may be hostile, and can send its client on to any address, by a redirect or as the place
to log in. So checking its name is not enough: skopeo goes through the gateway, as a sandbox does.
"""

import asyncio
import contextlib
import functools
import ipaddress
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from pinfold.control.settings import Settings
from pinfold.host.images.registry import Reference
from pinfold.host.images.tools import ToolError, Wiring
from pinfold.host.network import Network, SessionNetwork
from pinfold.host.network.patterns import Address, as_address
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import new_id
from pinfold.model.tokens import Caller


@dataclass(frozen=True, slots=True)
class Registries:
    """Chooses the network of each pull and push. None stands for the server's own."""

    _settings: Settings
    _gateway: Network

    async def wiring_for(self, caller: Caller, reference: str) -> Wiring | None:
        return None if caller.operator else await self.guarded(reference)

    async def guarded(self, reference: str, denied_cidrs: Sequence[str] = ()) -> Wiring | None:
        """Return the way through the gateway, unless the operator has listed the registry."""
        parsed = Reference.parse(reference)
        if parsed.is_listed(self._settings.images.insecure_registries):
            denied = [ipaddress.ip_network(each) for each in denied_cidrs]
            addresses = await _addresses(parsed.host) if denied else []
            if any(address in each for address in addresses for each in denied):
                raise _refusal(
                    reference, f"The network policy denies the address of {parsed.host}."
                )
            return None
        if parsed.is_on_loopback:
            raise _refusal(
                reference,
                f"{parsed.registry} is on the server's loopback. Its operator can get or send the "
                "image, or list that in images.insecure_registries in config.toml.",
            )
        # Registries keep their logins and their layers on other hosts, which no policy would list.
        policy = Policy("allow-all", denied_cidrs=tuple(denied_cidrs))
        return functools.partial(self._through_gateway, reference, policy)

    @contextlib.asynccontextmanager
    async def _through_gateway(
        self, reference: str, policy: Policy, pid: int
    ) -> AsyncIterator[None]:
        gateway, name = self._gateway, new_id("registry")
        try:
            await gateway.attach(name, pid)
            await gateway.configure(name, SessionNetwork(policy))
            yield
        except ToolError:
            # skopeo sees only a broken connection, which it would be worth trying again.
            tried = [each for each in await gateway.connections(name) if each.protocol != "dns"]
            for each in tried:
                if each.verdict in ("denied", "blocked"):
                    raise _refusal(reference, each.detail or each.rule) from None
            if tried and tried[-1].verdict == "failed":
                raise ToolError(f"dial tcp: {tried[-1].detail}".removesuffix(".")) from None
            raise
        finally:
            await gateway.detach(name)


def _refusal(reference: str, why: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"The registry of {reference} is out of bounds. {why}", code="registry_refused"
    )


async def _addresses(host: str) -> list[Address]:
    """Look a host up. With no answer, as behind a proxy, the pull succeeds or fails by itself."""
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [address for *_, place in found if (address := as_address(str(place[0])))]
