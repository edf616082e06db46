"""From a caller's request to the policy that is stored: checked, with presets spelled out."""

import contextlib
import dataclasses
from urllib.parse import urlsplit

from pinfold.control.capacity.queue import attended
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.context import Context
from pinfold.control.network.egress import Egress
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.storage.images import Images
from pinfold.host.guest.internal_commands import run_errand
from pinfold.host.network import normalise_cidr, normalise_domain
from pinfold.host.network.broker import check_rule
from pinfold.host.network.patterns import as_address, host_name
from pinfold.model.engines import EngineName
from pinfold.model.errors import ExecutableNotFoundError, InvalidRequestError
from pinfold.model.execution import Identity, Program
from pinfold.model.images import DEFAULT_IMAGE
from pinfold.model.network import Domain, Policy, PolicyChange, allowing, merged, with_secrets
from pinfold.model.presets import FIXED_HOSTS
from pinfold.model.records import Base, SandboxConfig, new_id
from pinfold.model.units import MINUTE_MS

MAX_DOMAINS = 1000
MAX_CIDRS = 1000
MAX_RULES = 200
_MAX_LEARNED = 20

# Each prints the URLs that its tool would use.
_QUESTIONS = {
    "pypi": """python3 -c '
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options = create_command("install").parse_args([])[0]
for url in (options.index_url, *options.extra_index_urls):
    print(url)
    if url.rstrip("/") == PyPI.simple_url.rstrip("/"):
        print("https://" + PyPI.file_storage_domain)
'""",
    "npm": "npm config get registry",
    "apt": "apt-get indextargets --no-release-info --format '$(SITE)'",
}


class Policies:
    def __init__(self, context: Context, egress: Egress, images: Images) -> None:
        self._context = context
        self._egress = egress
        self._images = images
        self._learning = KeyedLocks()
        self._learned: dict[tuple[str, str], list[str]] = {}

    async def applied(
        self, project: str, config: SandboxConfig, change: PolicyChange | None, base: Base
    ) -> SandboxConfig:
        if change is None:
            return config
        policy = with_secrets(checked_policy(change.policy), self._context.vault.seal)
        for preset in change.presets:
            policy = merged(
                policy, allowing(await self.hosts(project, preset, base, config.engine))
            )
        # Even with nothing to add, this makes a policy that allows nothing deny-all.
        policy = merged(policy, config.network if change.merge else Policy("deny-all"))
        _check_size(policy)
        return dataclasses.replace(config, network=policy)

    async def hosts(
        self, project: str, preset: str, base: Base | None = None, engine: EngineName = "container"
    ) -> list[str]:
        """An image that lacks the preset's tool borrows the default image's answer.

        Asking runs the image's programs, so one that is not built in gets the sandbox's `engine`.
        """
        if preset in FIXED_HOSTS:
            return [*FIXED_HOSTS[preset]]
        trusted = base is None or self._images.is_built_in(base.digest)
        if base and (own := await self._learn(preset, base, "container" if trusted else engine)):
            return own
        default = self._images.resolve(project, DEFAULT_IMAGE)
        if found := await self._learn(preset, default, "container"):
            return found
        raise InvalidRequestError(f"presets: no registry was found for {preset}. Allow it by name.")

    async def _learn(self, preset: str, base: Base, engine: EngineName) -> list[str]:
        key = preset, base.digest
        with self._context.reclaimer.pinned(base.digest):
            async with self._learning.hold(*key):
                if key not in self._learned:
                    self._learned[key] = _hosts_in(
                        await self._ask(_QUESTIONS[preset], base, engine)
                    )
        return self._learned[key]

    async def _ask(self, script: str, base: Base, engine: EngineName) -> str:
        """In a session of its own with no network. A sandbox's own answer could be its code's."""
        context, name = self._context, new_id("ask")
        image = context.host.images.get(base.digest)
        resources = default_config(context.settings).resources
        async with context.reclaimer.new_volume() as volume:
            limit = context.host.layer_limit(engine, resources.disk_bytes)
            await context.host.create_volume(volume, "layer", limit_bytes=limit)
            instance = await context.host.boot(
                name, image=base.digest, volume=volume, engine=engine, resources=resources
            )
            try:
                await instance.bind("sandbox", resources)
                await self._egress.furnish(
                    instance.guest,
                    hostname="sandbox",
                    user=image.user,
                    cwd=image.cwd,
                    image_name=base.name,
                    ca_pem="",
                )
                env = {**self._egress.variables, **image.env}
                program = Program(
                    ["sh", "-c", script], Identity(image.user), "/", env, timeout_ms=MINUTE_MS
                )
                with contextlib.suppress(ExecutableNotFoundError):
                    return (await attended(run_errand(instance.guest, program))).stdout
                return ""
            finally:
                await context.host.destroy(name, instance)


def _hosts_in(output: str) -> list[str]:
    found: dict[str, None] = {}
    for url in output.split():
        with contextlib.suppress(ValueError):
            host = urlsplit(url).hostname or ""
            if host_name(host) or as_address(host):
                found[host] = None
    return [*found][:_MAX_LEARNED]


def checked_policy(policy: Policy) -> Policy:
    """Return a policy with its names and ranges in normal form, or refuse it."""
    _check_size(policy)
    try:
        for rule in (rule for domain in policy.domains for rule in domain.rules):
            check_rule(rule)
        return dataclasses.replace(
            policy,
            domains=tuple(Domain(normalise_domain(d.pattern), d.rules) for d in policy.domains),
            allowed_cidrs=tuple(map(normalise_cidr, policy.allowed_cidrs)),
            denied_cidrs=tuple(map(normalise_cidr, policy.denied_cidrs)),
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"networkPolicy: {error.message}") from None


def _check_size(policy: Policy) -> None:
    for what, count, most in (
        ("domains", len(policy.domains), MAX_DOMAINS),
        ("subnets", len(policy.allowed_cidrs) + len(policy.denied_cidrs), MAX_CIDRS),
        ("rules", sum(len(domain.rules) for domain in policy.domains), MAX_RULES),
    ):
        if count > most:
            raise InvalidRequestError(f"networkPolicy: at most {most:,} {what}.")
