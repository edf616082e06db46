"""All that goes into a pane, gathered and checked before anything is created."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.presets import PROVIDERS
from pinfold.model.units import MINUTE_MS, parse_duration
from pinfold.panes import keys, launcher, personal
from pinfold.panes.agents import Agent
from pinfold.panes.logins import Login
from pinfold.panes.pane import Choices
from pinfold.panes.project import Project
from pinfold.panes.state import State
from pinfold.sdk.network.policy import NetworkPolicy, combined
from pinfold.sdk.network.secrets import Secret
from pinfold.workspace.policies import allowing

DEFAULT_IDLE = "1h"
_LEAST_IDLE_MS = 5 * MINUTE_MS


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What the panes of one start share, with the project file and the command line merged."""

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

    def policy(self, *more: str) -> NetworkPolicy:
        usual = allowing(personal.allow_list(self.project.root))
        return combined(usual, NetworkPolicy(domains=more), self.network)


class Outfit:
    """What one agent adds to a recipe."""

    def __init__(self, state: State, recipe: Recipe, agent: Agent) -> None:
        self.agent, self._recipe = agent, recipe
        self.loan = keys.lend(agent.keys)
        self.login = {} if self.loan.secrets else Login(state, recipe.project, agent).files()
        self.settings = personal.Settings()
        if recipe.choices.settings:
            self.settings = personal.agent_settings(agent)
        self._configuration = agent.configure(self.loan.variables)

    def home_files(self) -> dict[str, bytes]:
        prepared = {path: text.encode() for path, text in self._configuration.files.items()}
        return self.settings.files | prepared | self.login

    def sandbox_options(self) -> dict[str, Any]:
        """For a create or a fork, which then keeps none of another agent's keys."""
        recipe, agent, configuration = self._recipe, self.agent, self._configuration
        hosts = [*agent.allow]
        if not self.loan.secrets:
            hosts += agent.login_hosts
            hosts += [PROVIDERS[keys.PROVIDER_OF[each]].host for each in agent.keys]
        arguments = [*configuration.arguments, *agent.args, *recipe.choices.args]
        script = launcher.script(agent, arguments, recipe.choices.directory)
        env = {**configuration.env, **recipe.env, **self.loan.variables, launcher.VARIABLE: script}
        return {
            "network": recipe.policy(*hosts),
            "secrets": [*self.loan.secrets, *recipe.secrets],
            "env": env,
            "vcpus": recipe.project.vcpus,
            "memory": recipe.project.memory,
            "ports": sorted({*recipe.project.ports, *recipe.choices.ports}),
            "private_previews": True,
            "timeout": recipe.idle,
            "persistent": True,
        }
