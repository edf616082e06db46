"""Adds to a project's configuration what a pane needs for its agent."""

from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.work_marks import PANE_TAG
from pinfold.model.units import parse_duration
from pinfold.panes import launcher, personal
from pinfold.panes.agents import Agent
from pinfold.panes.credentials import broker_keys
from pinfold.panes.logins import PaneLogin
from pinfold.panes.pane import Choices
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.workspace.projects.config import ProjectConfig

DEFAULT_IDLE = "1h"
LEAST_IDLE = "5m"


def check_choices(choices: Choices, shared: ProjectConfig) -> None:
    if parse_duration(idle := _idle(choices, shared)) < parse_duration(LEAST_IDLE):
        raise InvalidRequestError(f"A pane's idle time is at least {LEAST_IDLE}, not {idle}.")
    tags = shared.settings.get("tags") or {}
    if len(tags) > 1 or any(key.partition("-")[0] == PANE_TAG for key in tags):
        raise InvalidRequestError(
            "A pane has tags of its own, which leave room for one --tag, not named pane or pane-*."
        )


def _idle(choices: Choices, shared: ProjectConfig) -> str:
    return choices.idle or shared.project.idle or DEFAULT_IDLE


class AgentConfig:
    """Holds what one agent adds to the shared configuration: its keys or login, and settings."""

    def __init__(self, shared: ProjectConfig, choices: Choices, agent: Agent) -> None:
        self.agent, self.choices, self._shared = agent, choices, shared
        self.brokered = broker_keys(agent.keys)
        has_key = bool(self.brokered.secrets)
        self.login = PaneLogin(shared.state, shared.project.root, agent, has_key=has_key)
        self.settings = personal.UserSettings()
        if self.choices.settings:
            self.settings = personal.agent_settings(agent)
        self._defaults = agent.configure(self.brokered.variables, shared.workspace)

    def home_files(self) -> dict[str, bytes]:
        prepared = {path: text.encode() for path, text in self._defaults.files.items()}
        return self.settings.files | prepared | self.login.home_files()

    def sandbox_options(self) -> SandboxSettings:
        """Return the options for a create or a fork. They replace any other agent's keys."""
        shared, agent, defaults = self._shared, self.agent, self._defaults
        arguments = [*defaults.arguments, *agent.args, *self.choices.args]
        script = launcher.script(
            agent,
            arguments,
            shared.workspace,
            self.choices.directory,
            logs_in=self.login.is_per_pane,
        )
        env = {**defaults.env, **shared.env, **self.brokered.variables, launcher.VARIABLE: script}
        return shared.sandbox_options(*agent.allow, *self.login.hosts) | {
            "secrets": [*self.brokered.secrets, *self.login.secrets, *shared.secrets],
            "env": env,
            "private_previews": shared.settings.get("private_previews") is not False,
            "timeout": _idle(self.choices, shared),
            "persistent": True,
        }
