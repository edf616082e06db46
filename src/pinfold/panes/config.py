"""Gathers and checks all that goes into a pane, before anything is created."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MINUTE_MS, parse_duration
from pinfold.panes import launcher, personal
from pinfold.panes.agents import PROVIDER_OF, Agent
from pinfold.panes.credentials import Login, broker_keys
from pinfold.panes.pane import Choices
from pinfold.sdk.network.policy import NetworkPolicy, allowing, combined
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.workspace.environment import directory_of
from pinfold.workspace.projects.file import Project
from pinfold.workspace.projects.store import LocalStore

DEFAULT_IDLE = "1h"
_LEAST_IDLE_MS = 5 * MINUTE_MS


@dataclass(frozen=True, kw_only=True)
class SharedConfig:
    """Holds what the panes of one start share: the project file merged with the command line."""

    state: LocalStore
    project: Project
    choices: Choices
    network: NetworkPolicy
    secrets: Sequence[Secret]
    env: Mapping[str, str]

    def __post_init__(self) -> None:
        if parse_duration(self.idle) < _LEAST_IDLE_MS:
            raise InvalidRequestError(f"A pane's idle time is at least 5m, not {self.idle}.")

    @property
    def idle(self) -> str:
        return self.choices.idle or self.project.idle or DEFAULT_IDLE

    @property
    def workspace(self) -> str:
        """Where the project's files are in a pane."""
        return directory_of(self.project.definition)

    def policy(self, *domains: str) -> NetworkPolicy:
        """Return what the project's sandboxes and builds may reach, with `domains` too."""
        usual = allowing(personal.allow_list(self.project.root))
        return combined(usual, NetworkPolicy(domains=domains), self.network)

    def sandbox_options(self, *domains: str) -> SandboxSettings:
        """Return the options of any sandbox of the project, which may also reach `domains`."""
        return SandboxSettings(
            network=self.policy(*domains),
            secrets=self.secrets,
            env=self.env,
            vcpus=self.project.vcpus,
            memory=self.project.memory,
        )


class AgentConfig:
    """Holds what one agent adds to the shared configuration: its keys or login, and settings."""

    def __init__(self, shared: SharedConfig, agent: Agent) -> None:
        self.agent, self._shared = agent, shared
        self.brokered = broker_keys(agent.keys)
        login = Login(shared.state, shared.project, agent)
        self.login = {} if self.brokered.secrets else login.files()
        self.settings = personal.UserSettings()
        if shared.choices.settings:
            self.settings = personal.agent_settings(agent)
        self._defaults = agent.configure(self.brokered.variables, shared.workspace)

    def home_files(self) -> dict[str, bytes]:
        prepared = {path: text.encode() for path, text in self._defaults.files.items()}
        return self.settings.files | prepared | self.login

    def sandbox_options(self) -> SandboxSettings:
        """Return the options for a create or a fork. They replace any other agent's keys."""
        shared, agent, defaults = self._shared, self.agent, self._defaults
        hosts = [*agent.allow]
        if not self.brokered.secrets:
            hosts += agent.login_hosts
            hosts += [PROVIDERS[PROVIDER_OF[each]].host for each in agent.keys]
        arguments = [*defaults.arguments, *agent.args, *shared.choices.args]
        script = launcher.script(agent, arguments, shared.workspace, shared.choices.directory)
        env = {**defaults.env, **shared.env, **self.brokered.variables, launcher.VARIABLE: script}
        return shared.sandbox_options(*hosts) | {
            "secrets": [*self.brokered.secrets, *shared.secrets],
            "env": env,
            "ports": sorted({*shared.project.ports, *shared.choices.ports}),
            "private_previews": True,
            "timeout": shared.idle,
            "persistent": True,
        }
