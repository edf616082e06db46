"""From the command line and the project file to a pane's recipe, with the user's consent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli import display
from pinfold.cli.changes.project import blaming, obtain_consent
from pinfold.cli.changes.questions import tell
from pinfold.cli.changes.upload import approved_plan, in_words
from pinfold.cli.display import printable
from pinfold.cli.environment import gather_env
from pinfold.cli.network_options import parse_allowed
from pinfold.cli.secret_specs import parse_secrets
from pinfold.cli.terminal.local import require_support
from pinfold.panes.agents import Agent
from pinfold.panes.pane import Choices
from pinfold.panes.project import Project
from pinfold.panes.provision import Provisioner
from pinfold.panes.recipe import Outfit, Recipe
from pinfold.panes.setup_commands import ErrandFailedError
from pinfold.panes.state import State
from pinfold.sdk.network.policy import combined
from pinfold.sdk.transport.client import Client
from pinfold.workspace.transfer import Plan

_SHOWN_LINES = 20


class Preparation:
    """Asks every question, and creates nothing."""

    def __init__(
        self, project: Project, agents: Sequence[Agent], choices: Choices, *, trust: bool
    ) -> None:
        require_support()
        self.state = State()
        # Until this has passed, nothing that the file names is read.
        obtain_consent(self.state, project, agents, trust=trust)
        passed = {name: os.environ[name] for name in project.pass_env if name in os.environ}
        with blaming(project, "allow"):
            allowed = parse_allowed([*project.allow])
        with blaming(project, "secrets"):
            secrets = parse_secrets([*project.secrets])
        self.recipe = Recipe(
            project=project,
            choices=choices,
            network=combined(allowed, parse_allowed([*choices.allow])),
            secrets=[*parse_secrets([*choices.secrets]), *secrets],
            env={**project.env, **passed, **(gather_env(choices.env, None) or {})},
        )
        self.outfits = [Outfit(self.state, self.recipe, agent) for agent in agents]

    def approve(self, *, yes: bool) -> Plan:
        project, choices = self.recipe.project, self.recipe.choices
        for outfit in {outfit.agent.name: outfit for outfit in self.outfits}.values():
            for line in _describe(outfit):
                tell(printable(line))
        return approved_plan(
            self.state.transfers,
            project,
            yes=yes,
            excludes=choices.exclude,
            include=choices.include,
            history=choices.history,
        )

    @contextmanager
    def provisioning(self, client: Client, plan: Plan) -> Iterator[Provisioner]:
        with showing_failed_output(), display.progress() as say:
            yield Provisioner(self.state, client, self.recipe, plan, say, in_words(say))


@contextmanager
def showing_failed_output() -> Iterator[None]:
    try:
        yield
    except ErrandFailedError as error:
        if quoted := quoted_tail(error.output):
            tell(quoted)
        raise


def quoted_tail(output: str) -> str:
    lines = output.rstrip().splitlines()[-_SHOWN_LINES:]
    return "\n".join(f"  | {printable(line.expandtabs())}" for line in lines)


def _describe(outfit: Outfit) -> Iterator[str]:
    agent = outfit.agent
    for variable, host in outfit.loan.hosts.items():
        yield f"{agent.name} uses {variable} at {host}. The key stays outside the sandbox."
    if outfit.login:
        yield f"{agent.name} gets a copy of your login, which code in the sandbox can read."
    elif agent.keys and not outfit.loan.hosts:
        login = f", or run `pinfold pane login {agent.name}`" if agent.login else ""
        yield f"{agent.name} has no key. For later panes, set {' or '.join(agent.keys)}{login}."
    if outfit.settings.files or outfit.settings.held_back:
        yield f"Your settings for {agent.name}:"
        yield from (f"  ~/{path}" for path in outfit.settings.files)
        yield from (f"  ~/{path} is held back: {why}" for path, why in outfit.settings.held_back)
