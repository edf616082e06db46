"""This module gives the gateway each session's policy, and records the session's connections."""

import asyncio
import contextlib
import dataclasses
import hashlib
import ipaddress
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pinfold.control.catalog import Catalog, Tables
from pinfold.control.network import apt_mirrors, etc_files, trust
from pinfold.control.network.host_network import mirror_variables
from pinfold.control.network.subscriptions import Subscriptions
from pinfold.control.vault import Vault, load_key
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import Guest
from pinfold.host.images.jobs.scrub import Traces
from pinfold.host.images.login_shells import PROFILE_PATH, profile_script
from pinfold.host.network import Network, SessionNetwork, Summary
from pinfold.host.network.broker import new_authority, new_signing_key, public_jwks
from pinfold.host.network.patterns import as_address, matches
from pinfold.model.egress.policy import (
    Connection,
    Domain,
    HostNetwork,
    Match,
    Matcher,
    Mirror,
    Policy,
    Rule,
    merged,
    with_secrets,
)
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.execution import ROOT, EtcFiles
from pinfold.model.machine.images import Image
from pinfold.model.records import TEAM, Authority, NetworkLog, Sandbox, Session, new_id
from pinfold.model.units import MIB

KEPT_LOGS = 5
"""The number of ended sessions whose network logs are kept for each sandbox."""
_LEAST_BUFFERS, _MOST_BUFFERS = 32 * MIB, 128 * MIB
"""The bounds on the gateway's buffers for a sandbox, which are otherwise half of its memory."""


@dataclasses.dataclass(eq=False)
class Egress:
    """Sets up a session's network access: its policy, certificate authority and /etc files."""

    _home: Path
    _catalog: Catalog
    _vault: Vault
    _network: Network
    _host_network: HostNetwork
    _subscriptions: Subscriptions

    def __post_init__(self) -> None:
        self.variables = etc_files.variables(self._host_network)
        self.mirror_variables = mirror_variables(self._host_network)

    def new_authority(self, name: str) -> Authority:
        certificate, key = new_authority(name)
        return Authority(certificate, self._vault.seal(key))

    def needs_own_stores(self, policy: Policy) -> bool:
        return trust.needs_own_stores(self._host_network, policy)

    def environment(self, image: Image, policy: Policy) -> dict[str, str]:
        """Return the variables that the server and the image set. The sandbox's own go on top."""
        stores = trust.own_store_variables(image.env) if self.needs_own_stores(policy) else {}
        return {**etc_files.placeholders(policy), **self.variables, **image.env, **stores}

    def build_files(self, image: Image) -> dict[str, str]:
        """Return the resolver's and the mirrors' files, which a build mounts instead of writing."""
        files = etc_files.contents(self._host_network, builtin=image.like_builtin)
        return {path: text for path, text in files.items() if text}

    def apt_destination(self, image: Image, source: str) -> str:
        """Return the URL from which a session of `image` fetches one of apt's sources, if any."""
        return apt_mirrors.destination(self._host_network, source) if image.like_builtin else source

    def private_cas(self, sandbox: Sandbox) -> str:
        """Return the CAs that a sandbox needs under its present policy, which may be none."""
        if not self.needs_own_stores(sandbox.config.network):
            return ""
        return "".join((*self._host_network.extra_cas, sandbox.authority.certificate))

    async def write_etc_files(
        self, guest: Guest, image: Image, ca_pem: str, *, own_stores: bool
    ) -> None:
        """Write a new session's resolver, certificate authorities and login script into its /etc.

        Every sandbox trusts its own authority from the start, since a rule may be added later,
        under programs that have already read their settings.
        """
        found, builtin = self._host_network, image.like_builtin
        extras = trust.stores(found, ca_pem, image.env, builtin=builtin, own=own_stores)
        files = {**extras.files, **etc_files.contents(found, builtin=builtin)}
        files[PROFILE_PATH] = profile_script(image.env)
        method = apt_mirrors.METHOD
        programs = {method: files.pop(method)} if files.get(method) else {}
        await _prepare(guest, image, dataclasses.replace(extras, files=files, programs=programs))

    async def extend_trust(self, guest: Guest, image: Image, sandbox: Sandbox) -> None:
        """Reach programs' own stores in a running session, whose policy may have gained a rule."""
        if guest.version > 1 and self.needs_own_stores(sandbox.config.network):
            ca_pem, builtin = sandbox.authority.certificate, image.like_builtin
            extras = trust.stores(self._host_network, ca_pem, image.env, builtin=builtin, own=True)
            # A session that has just ended gets them at its next start.
            with contextlib.suppress(UnavailableError):
                await _prepare(guest, image, extras)

    def with_traces(self, traces: Traces) -> Traces:
        """Add what sessions write into a sandbox's files, for an image of it to leave out."""
        files = ("/etc/hostname", PROFILE_PATH, trust.SUDOERS, *apt_mirrors.PATHS)
        return traces._replace(
            files=(*traces.files, *files),
            links=(*traces.links, *((trust.BUNDLE, each) for each in trust.BUNDLES)),
            of_sandbox=True,
            company_cas=self._host_network.extra_cas,
            public_cas=hashlib.sha256(trust.public_cas()).hexdigest(),
        )

    async def apply(
        self,
        session_id: str,
        sandbox: Sandbox,
        *,
        first: Policy | None = None,
        last: Policy | None = None,
    ) -> None:
        """Put the sandbox's policy in force. `first` and `last` apply too, until the next call.

        Their rules come before and after the sandbox's own.
        """
        vault = self._vault
        policy = with_secrets(sandbox.config.network, vault.open)
        policy = merged(first, policy) if first else policy
        policy = self._with_mirror_logins(merged(policy, last) if last else policy)
        policy = self._subscriptions.brokered(sandbox.project, policy)
        rules = [rule for domain in policy.domains for rule in domain.rules]
        share = sandbox.config.resources.memory_mib * MIB // 2
        buffers = min(max(share, _LEAST_BUFFERS), _MOST_BUFFERS)
        settings = SessionNetwork(policy, buffer_bytes=buffers)
        if rules:
            forwards = any(rule.forward_url for rule in rules)
            identity = {"iss": "pinfold", "team_id": TEAM, "project_id": sandbox.project}
            settings = SessionNetwork(
                policy,
                sandbox.authority.certificate,
                vault.open(sandbox.authority.sealed_key),
                identity | {"sandbox_id": session_id, "sandbox_name": sandbox.name},
                await self._signing_key() if forwards else None,
                buffers,
            )
        await self._network.configure(session_id, settings)

    async def public_keys(self) -> dict[str, Any]:
        return public_jwks(await self._signing_key())

    async def connections(self, sandbox: Sandbox) -> list[Connection]:
        """List the connections of a sandbox's latest sessions, oldest first."""
        live = await self._network.connections(sandbox.session_id)
        ended = self._catalog.read.network_logs.all(sandbox_id=sandbox.id)
        if ended and ended[-1].session_id == sandbox.session_id:
            live = []
        return [connection for log in ended for connection in log.connections] + live

    async def last_refusal(self, session_id: str) -> str | None:
        """Return why a running session's latest refused or failed connection did not succeed."""
        found = reversed(await self._network.connections(session_id))
        return next((each.detail for each in found if each.verdict != "allowed"), None)

    def _with_mirror_logins(self, policy: Policy) -> Policy:
        """Add the logins of the mirrors that the policy allows. The sandbox's rules come first."""
        mirrors = sorted(self._host_network.mirrors, key=lambda each: -len(each.url))
        logins = [login for login in map(_login_for, mirrors) if login]
        wanted = tuple(login for login in logins if allows(policy, login.pattern))
        return merged(policy, Policy("custom", wanted)) if wanted else policy

    async def _signing_key(self) -> str:
        key = await asyncio.to_thread(
            load_key, self._home, "forwarding.pem", lambda: new_signing_key().encode()
        )
        return key.decode()


def record_traffic(tables: Tables, session: Session, summary: Summary) -> None:
    """Save a session's traffic in the transaction that ends it, and delete the oldest logs."""
    sent, received = summary.sent_bytes, summary.received_bytes
    tables.sessions.update(session.id, sent_bytes=sent, received_bytes=received)
    if not summary.connections:
        return
    sandbox = tables.sandboxes.one(id=session.sandbox_id)
    tables.sandboxes.update(
        sandbox.id,
        total_sent_bytes=sandbox.total_sent_bytes + sent,
        total_received_bytes=sandbox.total_received_bytes + received,
    )
    closed = tuple(dataclasses.replace(each, open=False) for each in summary.connections)
    logs = tables.network_logs
    logs.insert(NetworkLog(new_id("log"), sandbox.id, session.id, closed))
    kept = sorted(logs.values("id", where=logs.c.sandbox_id == sandbox.id))
    for (old,) in kept[:-KEPT_LOGS]:
        logs.delete(id=old)


def suggest(connections: list[Connection], policy: Policy) -> tuple[list[str], list[str]]:
    """List the hosts that a policy lacks, and the exceptions that only the operator can add."""
    hosts: dict[str, None] = {}
    exceptions: dict[str, None] = {}
    for each in connections:
        target = each.host or each.address
        if not target or each.protocol == "udp":
            continue
        if each.verdict == "denied":
            # A denied range is the owner's own choice, and the policy may have grown since.
            if each.rule not in policy.denied_cidrs and not allows(policy, target):
                hosts[target] = None
        elif each.verdict == "blocked" and each.rule.endswith(" address"):
            exceptions[f"{target if each.host else _as_range(target)}:{each.port}"] = None
    return [*hosts], [*exceptions]


async def _prepare(guest: Guest, image: Image, extras: EtcFiles) -> None:
    await Files(guest, ROOT).prepare(
        user=image.user, cwd=image.cwd, extras=extras, public_cas=trust.public_cas
    )


def _login_for(mirror: Mirror) -> Domain | None:
    """Make a rule that adds a mirror's login only to reads of it, as the token may allow more."""
    url = urlsplit(mirror.url)
    if not mirror.authorization or url.scheme != "https" or as_address(url.hostname or ""):
        return None
    # A package index serves its files beside `/simple`, so allow the parent path.
    top = re.sub(r"/\+?simple$", "", url.path.rstrip("/")) + "/"
    match = Match(Matcher("starts_with", top), ("GET", "HEAD"))
    rule = Rule(match, {"Authorization": mirror.authorization}, tls_port=url.port or 443)
    return Domain(url.hostname or "", (rule,))


def allows(policy: Policy, host: str) -> bool:
    """Say whether a policy lists a name or an address. Its denied ranges are not looked at."""
    if address := as_address(host):
        listed = any(address in ipaddress.ip_network(each) for each in policy.allowed_cidrs)
    else:
        listed = any(matches(domain.pattern, host) for domain in policy.domains)
    return listed or policy.mode == "allow-all"


def _as_range(address: str) -> str:
    found = ipaddress.ip_network(address)
    return f"[{found}]" if found.version == 6 else str(found)
