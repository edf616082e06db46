"""Changes a sandbox's network policy, and reads the log of what it tried to reach."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import filterfalse
from typing import Annotated, final

from pinfold.sdk.network.policy import NetworkPolicy, combined, is_cidr, policy_body
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.session import SandboxPart
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import Facade, method, static, waited
from pinfold.sdk.values import Json


@dataclass(frozen=True, kw_only=True)
class ConnectionInfo(Record):
    """Records a sandbox's attempt to reach something. The sandbox chose `host`, so distrust it."""

    started_at: datetime
    protocol: str
    host: str | None
    address: str | None
    port: int
    verdict: str
    """The outcome: `allowed`, `denied` by the policy, `blocked` despite the policy, or `failed`."""
    rule: str
    """The part of the policy, or the guard, that decided."""
    detail: str | None
    brokered: bool
    """Whether it went through the broker, which adds secrets."""
    sent_bytes: int
    received_bytes: int
    open: bool
    count: int
    """How many similar attempts were merged into this record."""


@dataclass(frozen=True, kw_only=True)
class NetworkSuggestion(Record):
    """Lists the refused hosts that could be allowed. The sandbox chose them, so check them."""

    domains: Annotated[tuple[str, ...], Wire("allow", lambda it: tuple(filterfalse(is_cidr, it)))]
    cidrs: Annotated[tuple[str, ...], Wire("allow", lambda it: tuple(filter(is_cidr, it)))]
    exceptions: tuple[str, ...]
    """The `host:port` pairs that only the operator can open, in `network.exceptions`."""


@final
class AsyncNetwork(SandboxPart):
    """`sandbox.network` changes the policy now and for later sessions. It resumes no sandbox."""

    @staticmethod
    async def presets(*, client: Client | None = None) -> dict[str, list[str]]:
        """Return each preset's hosts. A package registry's are those the default image uses."""
        answer = await Api.of(client).json(Call("GET", "/pinfold/v1/network/presets"))
        return dict(answer["presets"])

    async def set(self, policy: NetworkPolicy, *, secrets: Sequence[Secret] = ()) -> None:
        """Replace the policy and all secrets. Open connections that it does not allow are cut."""
        await self._link.patch({"networkPolicy": policy_body(policy, secrets)})

    async def allow(
        self, *, domains: Sequence[str] = (), presets: Sequence[str] = (), cidrs: Sequence[str] = ()
    ) -> None:
        """Add domains, presets and CIDRs to the policy, keeping its other rules and secrets."""
        more = NetworkPolicy(domains=domains, presets=presets, allowed_cidrs=cidrs)
        await self.set(combined(more, merge=True))

    async def log(self) -> list[ConnectionInfo]:
        """List the connections and look-ups of its latest sessions, oldest first."""
        return [parse(ConnectionInfo, raw) for raw in (await self._get("log"))["connections"]]

    async def suggest(self) -> NetworkSuggestion:
        """Return what to pass to `allow`, so that the denied connections would succeed."""
        return parse(NetworkSuggestion, await self._get("suggestion"))

    async def _get(self, what: str) -> Json:
        return await self._link.api.json(Call("GET", f"{self._link.extras_path}/network/{what}"))


@final
class Network(Facade[AsyncNetwork]):
    """`sandbox.network` changes the policy now and for later sessions. It resumes no sandbox."""

    presets = static(waited(AsyncNetwork.presets))
    set = method(waited(AsyncNetwork.set))
    allow = method(waited(AsyncNetwork.allow))
    log = method(waited(AsyncNetwork.log))
    suggest = method(waited(AsyncNetwork.suggest))
