"""Turns the command line and the project file into a pane's configuration, with consent."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.changes.projects import provisioning, storable, trusted_config
from pinfold.cli.foreground.local_terminal import require_support
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.display import print_stderr, printable
from pinfold.panes.agents import Agent
from pinfold.panes.config import AgentConfig, check_choices
from pinfold.panes.custom_agents import requests_of
from pinfold.panes.pane import Choices
from pinfold.panes.provision import PaneMaker
from pinfold.workspace.projects.file import Project


def choices_of(options: SandboxFlags, upload: UploadFlags) -> Choices:
    """Put the flags that panes share with runs and MCP in the form in which a pane stores them."""
    given, usual = storable(options)._asdict(), SandboxFlags._field_defaults
    return Choices(
        sandbox={name: each for name, each in given.items() if each != usual[name]},
        exclude=upload.exclude or [],
        include=upload.include or [],
        history=upload.history,
    )


class Preparation:
    """Gathers and checks all that new panes need, and asks the user before any pane is made."""

    def __init__(
        self, project: Project, agents: Sequence[Agent], choices: Choices, *, trust: bool
    ) -> None:
        require_support()
        self.shared = trusted_config(
            project,
            SandboxFlags(**choices.sandbox),
            trust=trust,
            also_allow=choices.allow,
            more_requests=requests_of(agents),
        )
        check_choices(choices, self.shared)
        self.configs = [AgentConfig(self.shared, choices, agent) for agent in agents]
        self._choices = choices

    @contextmanager
    def making(self, *, yes: bool) -> Iterator[PaneMaker]:
        """Show what the agents get and what would be uploaded, ask, and yield a `PaneMaker`."""
        for config in self.configs:
            config.login.look_up(self.shared.client)
        for config in {config.agent.name: config for config in self.configs}.values():
            for line in _describe(config):
                print_stderr(printable(line))
        choices, root = self._choices, self.shared.project.root
        picked = [path for path in choices.picked if os.path.lexists(root / path)]
        upload = UploadFlags(choices.exclude, [*choices.include, *picked], choices.history)
        with provisioning(self.shared, upload, yes=yes) as provisioner:
            yield PaneMaker(provisioner)


def _describe(config: AgentConfig) -> Iterator[str]:
    agent = config.agent
    for variable, host in config.brokered.hosts.items():
        yield f"{agent.name} uses {variable} at {host}. The key stays outside the sandbox."
    yield from config.login.notices()
    if config.settings.files or config.settings.held_back:
        yield f"Your settings for {agent.name}:"
        yield from (f"  ~/{path}" for path in config.settings.files)
        yield from (f"  ~/{path} is held back: {why}" for path, why in config.settings.held_back)
