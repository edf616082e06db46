"""Holds what every sandbox of a project gets: its project file merged with the command line."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pinfold.model.errors import InvalidRequestError
from pinfold.sdk.network.policy import NetworkPolicy, combined
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.options import SandboxBase, SandboxInfo, SandboxSettings
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Duration
from pinfold.workspace.backends.sandbox.provision import settings_to_remember
from pinfold.workspace.environment import directory_of
from pinfold.workspace.projects.file import Project
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.references import References


def overlaps(one: str, other: str) -> bool:
    """Tell whether either of two absolute paths is the other, or lies within it."""
    pair = [posixpath.normpath(one), posixpath.normpath(other)]
    return posixpath.commonpath(pair) in pair


@dataclass(frozen=True, kw_only=True)
class ProjectConfig:
    """Configures the sandboxes of one start. The user has agreed to what `project` asks for."""

    client: Client
    project: Project
    base: SandboxBase
    """The engine, and the image or the snapshot, unless the project builds its own."""
    settings: SandboxSettings = field(repr=False)
    references: References
    """Where the variables and the secrets of `settings` came from."""
    inherits_policy: bool = False
    """Whether the policy of `settings` adds to that of the snapshot."""
    wait: Duration = 0
    state: LocalStore = field(default_factory=LocalStore)

    def __post_init__(self) -> None:
        # A fork has no drive's files, so its copy of the project would seem to have lost them.
        for path in self.settings.get("mounts") or ():
            if overlaps(path, self.workspace):
                raise InvalidRequestError(
                    f"A drive at {path} would overlap the project's files in {self.workspace}. "
                    "Mount it elsewhere."
                )

    @property
    def workspace(self) -> str:
        """Where the project's files are in a sandbox."""
        return directory_of(self.project.definition)

    @property
    def env(self) -> Mapping[str, str]:
        return self.settings.get("env") or {}

    @property
    def secrets(self) -> Sequence[Secret]:
        return self.settings.get("secrets", ())

    @property
    def writes_drives(self) -> bool:
        mounts = (self.settings.get("mounts") or {}).values()
        return not all(isinstance(each, Mount) and each.read_only for each in mounts)

    @cached_property
    def origin(self) -> SandboxInfo | None:
        """A sandbox as the user's snapshot gives it. Only that shows its engine and its policy."""
        if not self.base.get("snapshot"):
            return None
        probe = Sandbox.create(persistent=False, pausable=False, client=self.client, **self.base)
        with probe as sandbox:
            return sandbox.info

    def policy(self, *domains: str) -> NetworkPolicy:
        """Return what the project's sandboxes and builds may reach, with `domains` too."""
        parts = [self.settings.get("network") or NetworkPolicy(), NetworkPolicy(domains=domains)]
        if self.inherits_policy and self.origin:
            parts.append(NetworkPolicy.from_api(settings_to_remember(self.origin)["network"]))
        whole = combined(*parts)
        whole._merge = False  # Or a fork would keep the keys of the sandbox that it came from.
        return whole

    def sandbox_options(self, *domains: str) -> SandboxSettings:
        """Return the options of any sandbox of the project, which may also reach `domains`."""
        return self.settings | {"network": self.policy(*domains)}
