"""Turns the command line and the project file into a pane's configuration, with consent."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli.changes.upload import (
    approved_plan,
    naming_project_file,
    obtain_consent,
    progress_through,
    steps_through,
)
from pinfold.cli.foreground.local_terminal import require_support
from pinfold.cli.options.network import parse_allowed
from pinfold.cli.options.secrets import parse_secrets
from pinfold.cli.output import display
from pinfold.cli.output.display import print_stderr, printable
from pinfold.cli.output.failed_output import showing_failed_output
from pinfold.model.io.variables import gather_env
from pinfold.panes.agents import Agent
from pinfold.panes.config import AgentConfig, SharedConfig
from pinfold.panes.custom_agents import requests_of
from pinfold.panes.pane import Choices
from pinfold.panes.provision import Provisioner
from pinfold.sdk.network.policy import combined
from pinfold.sdk.transport.client import Client
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects.file import Project
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import Plan


class Preparation:
    """Gathers and checks all that new panes need, and asks the user before any pane is made."""

    def __init__(
        self, project: Project, agents: Sequence[Agent], choices: Choices, *, trust: bool
    ) -> None:
        require_support()
        self.state = LocalStore()
        # No variable or secret that the project file names is read until the user consents.
        obtain_consent(project, requests_of(agents), trust=trust)
        passed = {name: os.environ[name] for name in project.pass_env if name in os.environ}
        with naming_project_file(project, "allow"):
            allowed = parse_allowed([*project.allow])
        with naming_project_file(project, "secrets"):
            secrets = parse_secrets([*project.secrets])
        self.shared = SharedConfig(
            state=self.state,
            project=project,
            choices=choices,
            network=combined(allowed, parse_allowed([*choices.allow])),
            secrets=[*parse_secrets([*choices.secrets]), *secrets],
            env={**project.env, **passed, **(gather_env(choices.env, None) or {})},
        )
        self.configs = [AgentConfig(self.shared, agent) for agent in agents]

    @contextmanager
    def provisioning(self, client: Client, *, yes: bool) -> Iterator[Provisioner]:
        """Show what the agents get and what would be uploaded, ask, and yield a `Provisioner`."""
        for config in {config.agent.name: config for config in self.configs}.values():
            for line in _describe(config):
                print_stderr(printable(line))
        plan = self._approved_plan(yes=yes)
        with showing_failed_output(), display.progress() as show:
            environment = self._environment(client, plan, show)
            reporters = show, progress_through(show), steps_through(show)
            yield Provisioner(client, self.shared, plan, environment, *reporters)

    def built(self, client: Client) -> ProjectEnvironment:
        """Build the project's image as for a pane, from the files that the user agrees to."""
        plan = self._approved_plan(yes=False)
        with showing_failed_output(), display.progress() as show:
            environment = self._environment(client, plan, show)
        self.state.transfers.discard(plan)
        return environment

    def _approved_plan(self, *, yes: bool) -> Plan:
        choices = self.shared.choices
        return approved_plan(
            self.state.transfers,
            self.shared.project,
            yes=yes,
            excludes=choices.exclude,
            include=choices.include,
            history=choices.history,
        )

    def _environment(
        self, client: Client, plan: Plan, show: Callable[[str], None]
    ) -> ProjectEnvironment:
        shared = self.shared
        if not (definition := shared.project.definition):
            return ProjectEnvironment(shared.project.image)
        try:
            return ProjectEnvironment.build(
                definition,
                plan,
                client=client,
                network=shared.policy(),
                secrets=shared.secrets,
                show=steps_through(show),
            )
        except BaseException:
            self.state.transfers.discard(plan)
            raise


def _describe(config: AgentConfig) -> Iterator[str]:
    agent = config.agent
    for variable, host in config.brokered.hosts.items():
        yield f"{agent.name} uses {variable} at {host}. The key stays outside the sandbox."
    if config.login:
        yield f"{agent.name} gets a copy of your login, which code in the sandbox can read."
    elif agent.keys and not config.brokered.hosts:
        login = f", or run `pinfold pane login {agent.name}`" if agent.login else ""
        yield f"{agent.name} has no key. For later panes, set {' or '.join(agent.keys)}{login}."
    if config.settings.files or config.settings.held_back:
        yield f"Your settings for {agent.name}:"
        yield from (f"  ~/{path}" for path in config.settings.files)
        yield from (f"  ~/{path} is held back: {why}" for path, why in config.settings.held_back)
