"""`agent run` and `agent chat`."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pinfold.cli import network_options
from pinfold.cli.agent import options
from pinfold.cli.changes.options import Exclude, Include, Trust
from pinfold.cli.options import Image
from pinfold.cli.outcome import UsageError
from pinfold.model.units import SECOND_MS, parse_duration

if TYPE_CHECKING:
    from pinfold.agent import Run, Settings
    from pinfold.workspace import WorkspaceState


@dataclass(frozen=True, kw_only=True)
class Start:
    """The options of a new run."""

    sandbox: options.Sandbox = None
    repo: options.Repo = None
    workdir: options.Workdir = None
    model: options.Model = None
    base_url: options.BaseUrl = None
    subagent_model: options.SubagentModel = None
    yes: options.Yes = False
    approvals: options.Approvals = None
    base: options.Base = None
    branch: options.Branch = None
    commit: options.Commit = False
    push: options.Push = False
    pull_request: options.PullRequest = False
    forge_api: options.ForgeApi = None
    max_steps: options.MaxSteps = 500
    max_tokens: options.MaxTokens = None
    context_window: options.Window = None
    idle_timeout: options.IdleTimeout = "30m"
    image: Image = None
    ports: network_options.Ports = None
    allow: options.Allow = None
    exclude: Exclude = None
    include: Include = None
    trust: Trust = False

    def prepare(self) -> Callable[[str], "Run"]:
        """Check all that can be checked. The result makes the run, given its task."""
        from pinfold.agent import Run
        from pinfold.agent.runs.run import prepared
        from pinfold.cli.agent import directory
        from pinfold.cli.connect import connect
        from pinfold.sdk.sandbox.sync import Sandbox

        self._check()
        state = self._workspace()
        settings = prepared(self._settings(), state)
        if self.sandbox:
            Sandbox.get(self.sandbox, client=connect())
        if self.sandbox or self.repo:
            return lambda task: Run.create(task, state, settings)
        project = directory.trusted_project(settings, trust=self.trust)
        excludes, include = self.exclude or (), self.include or ()
        return lambda task: directory.create(task, project, settings, excludes, include)

    def _check(self) -> None:
        if self.sandbox and self.repo:
            raise UsageError("Give --sandbox or --repo, not both.")
        if self.sandbox and (self.image or self.ports or self.allow):
            raise UsageError("--image, --port and --allow shape a new sandbox. Drop --sandbox.")
        if not self.repo and (self.base or self.push or self.pull_request or self.forge_api):
            raise UsageError("--base, --push, --pr and --forge-api need --repo.")
        if self.sandbox or self.repo:
            if self.exclude or self.include or self.trust:
                raise UsageError(
                    "--exclude, --include and --trust are for uploading the current directory."
                )
        elif self.workdir or self.branch:
            raise UsageError("--workdir and --branch need --sandbox or --repo.")
        if self.repo and not self.repo.startswith(("https://", "http://")):
            raise UsageError("--repo takes an https URL. For a local directory, run it from there.")

    def _workspace(self) -> "WorkspaceState":
        from pinfold.workspace import Source, WorkspaceState

        source = Source(self.repo, self.base, self.branch) if self.repo or self.branch else None
        return WorkspaceState("pinfold", self.sandbox, self.workdir, source)

    def _settings(self) -> "Settings":
        from pinfold.agent import Approvals, Settings
        from pinfold.sdk.transport.contexts import contexts_path

        own = contexts_path().with_name("approvals.toml")
        policy = self.approvals or (own if own.exists() else None)
        network_options.parse_allowed(self.allow or [])
        return Settings(
            model=self.model,
            base_url=self.base_url,
            subagent_model=self.subagent_model,
            context_window=self.context_window,
            max_steps=self.max_steps,
            max_tokens=self.max_tokens,
            approvals=Approvals.load(policy) if policy else Approvals(),
            unattended=self.yes,
            idle_timeout=parse_duration(self.idle_timeout) / SECOND_MS,
            commit=self.commit,
            push=self.push,
            pull_request=self.pull_request,
            forge_api=self.forge_api,
            image=self.image,
            ports=self.ports or (),
            allow=network_options.split_lists(self.allow) if self.allow else None,
        )


def _with_start_options(command: Callable[..., int]) -> Callable[..., int]:
    """Typer reads a signature, so this puts `Start`'s fields in place of `**start`."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(Start).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in (*own, *shared)}
    return command


@_with_start_options
def run(
    task: Annotated[str, typer.Argument(metavar="TASK", help="What to do, or - to read it.")],
    detach: options.Detach = False,
    as_json: options.Events = False,
    **start: Any,
) -> int:
    """Have the agent do a task: on a copy of this directory, a clone, or in a sandbox.

    The run outlives this command. Exits with 3 if it waits for you, 4 when out of budget, 5 if
    it was cancelled and 1 if it failed.
    """
    from pinfold.cli.agent.following import Follower

    create = Start(**start).prepare()
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if task == "-" else task
    return Follower(create(text), as_json=as_json).launch(detach=detach)


@_with_start_options
def chat(
    run_id: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run to go on with.")
    ] = None,
    **start: Any,
) -> int:
    """Talk with the agent, turn by turn. Ctrl-C cancels a turn, and Ctrl-D leaves."""
    from pinfold.agent import Run
    from pinfold.cli.agent import following

    if run_id and Start(**start) != Start():
        raise UsageError("A run keeps the options that it was started with. Give only RUN.")
    if run_id:
        current = Run.get(run_id)
    else:
        create = Start(**start).prepare()
        if not (task := _next_message()):
            return 0
        current = create(task)
    follower = following.Follower(current, as_json=False)
    follower.catch_up()
    follower.renderer.echoes_user = not sys.stdin.isatty()
    while True:
        if current.report().status == "interrupted":
            following.start(current)
        try:
            report = follower.follow()
        except KeyboardInterrupt:
            print()
            report = follower.cancel()
        if report.status not in ("finished", "waiting"):
            follower.renderer.ending(report)
        follower.renderer.end_line()
        if report.status == "waiting" or not (message := _next_message()):
            follower.sum_up(report)
            return following.exit_code(report)
        current.send(message)


def _next_message() -> str | None:
    """A line that ends in a backslash goes on in the next."""
    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` editing and history.
    text = ""
    try:
        while not text.strip() or text.endswith("\n"):
            line = input(("  " if text else "\n> ") if is_terminal else "")
            text += line[:-1] + "\n" if line.endswith("\\") else line
    except (EOFError, KeyboardInterrupt):
        return None
    return text
