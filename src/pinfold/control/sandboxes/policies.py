"""Turns a requested network policy into the stored one: validated, with presets expanded."""

import contextlib
import dataclasses
from urllib.parse import urlsplit

from pinfold.control.concurrency import KeyedLocks
from pinfold.control.network.egress import Egress
from pinfold.control.network.policies import check_size, checked_policy
from pinfold.control.sessions.boot import Booter
from pinfold.control.storage.images import Images
from pinfold.control.vault import Vault
from pinfold.host.network.patterns import as_address, host_name
from pinfold.model.egress.policy import (
    Policy,
    PolicyChange,
    allowing,
    merged,
    with_secrets,
    without_secrets,
)
from pinfold.model.egress.presets import FIXED_HOSTS
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.engines import EngineName
from pinfold.model.machine.images import DEFAULT_IMAGE
from pinfold.model.records import BaseImage, SandboxConfig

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
    "apt": "apt-get indextargets --no-release-info --format '$(REPO_URI)'",
}


class Policies:
    """Applies changes to policies, and learns which hosts a preset means for an image."""

    def __init__(self, vault: Vault, images: Images, booter: Booter, egress: Egress) -> None:
        self._egress = egress
        self._vault = vault
        self._booter = booter
        self._images = images
        self._learning = KeyedLocks()
        self._learned: dict[tuple[str, str], list[str]] = {}

    async def applied(
        self, project: str, config: SandboxConfig, change: PolicyChange | None, base: BaseImage
    ) -> SandboxConfig:
        if change is None:
            return config
        policy = with_secrets(checked_policy(change.policy), self._vault.seal)
        for preset in change.presets:
            policy = merged(
                policy, allowing(await self.hosts(project, preset, base, config.engine))
            )
        # Even with nothing to add, this makes a policy that allows nothing deny-all.
        policy = merged(policy, config.network if change.merge else Policy("deny-all"))
        check_size(policy)
        return dataclasses.replace(config, network=policy)

    def without_presets(self, config: SandboxConfig, change: PolicyChange | None) -> Policy:
        """Return the hosts that a change allows before any image is known, with no secrets."""
        if change is None:
            return config.network
        policy = without_secrets(checked_policy(change.policy))
        return merged(policy, config.network if change.merge else Policy("deny-all"))

    async def hosts(
        self,
        project: str,
        preset: str,
        base: BaseImage | None = None,
        engine: EngineName = "container",
    ) -> list[str]:
        """List a preset's hosts. An image that lacks the preset's tool gets the default image's.

        This runs the image's programs, so an image that is not built in runs on `engine`.
        """
        if preset in FIXED_HOSTS:
            return [*FIXED_HOSTS[preset]]
        if base:
            engine = "container" if self._images.is_built_in(base.digest) else engine
            if own := await self._learn(project, preset, base, engine):
                return own
        if found := await self._learn(project, preset, DEFAULT_IMAGE, "container"):
            return found
        raise InvalidRequestError(f"presets: no registry was found for {preset}. Allow it by name.")

    async def _learn(
        self, project: str, preset: str, image: BaseImage | str, engine: EngineName
    ) -> list[str]:
        """Learn a preset's hosts once, in a throwaway session: a sandbox's own code could lie."""
        async with (
            self._images.pinned(project, image) as base,
            self._learning.hold(key := (preset, base.digest)),
        ):
            if key not in self._learned:
                answer = await self._booter.run_script(base, engine, _QUESTIONS[preset])
                urls, found = answer.split(), self._images.get(base.digest)
                if preset == "apt":
                    urls = [self._egress.apt_destination(found, url) for url in urls]
                self._learned[key] = _hosts_in(urls)
            return self._learned[key]


def _hosts_in(urls: list[str]) -> list[str]:
    found: dict[str, None] = {}
    for url in urls:
        with contextlib.suppress(ValueError):
            host = urlsplit(url).hostname or ""
            if host_name(host) or as_address(host):
                found[host] = None
    return [*found][:_MAX_LEARNED]
