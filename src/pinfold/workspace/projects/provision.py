"""Takes the steps that make a ready sandbox of a project: build, set up, create, upload."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.sandbox.keep_alive import kept_running
from pinfold.sdk.sandbox.options import SandboxSettings
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setups
from pinfold.workspace.projects.config import ProjectConfig
from pinfold.workspace.projects.setup_commands import ShowStep
from pinfold.workspace.projects.snapshot_files import merging_upload
from pinfold.workspace.references import References
from pinfold.workspace.transfer import DirectoryLink, Plan, Progress
from pinfold.workspace.transfer.git.run import Git

# The user's settings serve other clones too, but an image may give its user no home to write.
_IDENTIFY = """
set -e
put() { [ -z "$2" ] || git config --global "$1" "$2" 2>/dev/null || git config "$1" "$2"; }
put user.name "$1"
put user.email "$2"
"""


@dataclass(frozen=True, kw_only=True)
class Provisioner:
    """Makes sandboxes from an upload that the user has agreed to.

    Call `create` and `fill`, make any forks, and then `finish` each. The caller deletes a sandbox
    that it could not finish.
    """

    config: ProjectConfig
    plan: Plan
    history: bool
    picked: Sequence[str]
    """The held-back paths that the user added to `plan` when asked."""
    show: ShowStep
    progress: Progress
    show_event: Callable[[BuildEvent], object]

    @cached_property
    def environment(self) -> ProjectEnvironment:
        """What the sandboxes start from. Its first use builds the project's image, if need be."""
        config, engine = self.config, self.config.base.get("engine")
        if origin := config.origin:
            return ProjectEnvironment(origin.image, origin.engine, origin.snapshot_id)
        if not (definition := config.project.definition):
            return ProjectEnvironment(config.base.get("image"), engine)
        return ProjectEnvironment.build(
            definition,
            self.plan,
            client=config.client,
            network=config.policy(),
            secrets=config.secrets,
            engine=engine,
            show=self.show_event,
        )

    @cached_property
    def start(self) -> ProjectEnvironment:
        """The environment with the results of the project's set-up. Its first use may run that."""
        environment = self.environment
        snapshot = setups.prepared(self.config, environment, self.plan, self.show, self.progress)
        return replace(environment, snapshot=snapshot) if snapshot else environment

    @property
    def references(self) -> References:
        """What gives a replacement for a lost sandbox the same variables, secrets and services."""
        return replace(self.config.references, devcontainer=self.environment.template)

    def create(self, name: str, settings: SandboxSettings, like: Sandbox | None = None) -> Sandbox:
        """Boot a sandbox that has yet to be filled, or else a fork of the filled one `like`."""
        config, base, settings = self.config, self.start.base, self.environment.settings(settings)
        self.show(f"Creating {name}")
        if like:
            return like.fork(name, wait=config.wait, **settings)
        return Sandbox.create(name, wait=config.wait, client=config.client, **base, **settings)

    def fill(self, sandbox: Sandbox, link_name: str) -> DirectoryLink:
        """Upload the files, and run the create commands. Changes come back through the link."""
        environment, git = self.environment, Git(self.plan.root)
        with kept_running(sandbox), ExitStack() as undo:
            with merging_upload(sandbox, environment, is_set_up=self.start != environment):
                link = self.config.state.transfers.upload(
                    self.plan,
                    sandbox,
                    name=link_name,
                    directory=environment.directory,
                    history=self.history,
                    progress=self.progress,
                )
                undo.callback(link.forget)
            identity = [git.ask("config", key) or "" for key in ("user.name", "user.email")]
            sandbox.run(["sh", "-c", _IDENTIFY, "sh", *identity], cwd=link.directory, check=True)
            environment.run_create_commands(sandbox, self.show_event)
            undo.pop_all()
        return link

    def finish(self, sandbox: Sandbox) -> None:
        """Have the start commands run, now and with each later session."""
        self.environment.add_start_commands(sandbox)
