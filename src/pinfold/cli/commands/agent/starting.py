"""The `agent run` and `agent chat` commands start a run."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pinfold.cli.changes.options import UploadFlags
from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.declare import argument, option, without
from pinfold.cli.options.sandbox import NOT_FOR_RUNS, SandboxFlags
from pinfold.cli.output.outcome import UsageError
from pinfold.model.units import SECOND_MS, parse_duration

if TYPE_CHECKING:
    from pinfold.agent import Run, Settings

AsEvents = Annotated[bool, option("--json", "Print each event as a line of JSON.")]
Detach = Annotated[bool, option("--detach -d", "Print the run's id, and leave it running.")]


class RunFlags(NamedTuple):
    """These flags configure a new run of the agent."""

    sandbox: Annotated[
        str | None,
        option(
            "--sandbox NAME",
            "Work in this sandbox of yours. The run never stops or deletes it.",
            complete=known.sandboxes,
        ),
    ] = None
    repo: Annotated[
        str | None, option("--repo URL", "Work on a clone, with any token in PINFOLD_GIT_PASSWORD.")
    ] = None
    workdir: Annotated[
        str | None, option("--workdir DIR", "Work in this directory of the sandbox.")
    ] = None
    model: Annotated[
        str | None, option("--model MODEL", "Use anthropic:NAME, openai:NAME or google:NAME.")
    ] = None
    base_url: Annotated[
        str | None, option("--base-url URL", "Use this endpoint, by default for chat completions.")
    ] = None
    subagent_model: Annotated[
        str | None, option("--subagent-model MODEL", "Use this model for subagents.")
    ] = None
    upload: Annotated[bool, option("--upload", "Agree to the upload, and to nothing else.")] = False
    unattended: Annotated[
        bool, option("--unattended", "Grant every approval, and decline the agent's questions.")
    ] = False
    yes: Annotated[bool, option("--yes -y", "Do as --upload and --unattended do.")] = False
    approvals: Annotated[
        str | None, option("--approvals FILE", "Read the approval policy from this TOML file.")
    ] = None
    base: Annotated[str | None, option("--base BRANCH", "Clone this branch of --repo.")] = None
    branch: Annotated[str | None, option("--branch NAME", "Work on this branch.")] = None
    commit: Annotated[bool, option("--commit", "Commit after each finished turn.")] = False
    push: Annotated[bool, option("--push", "Commit, and push the branch.")] = False
    pull_request: Annotated[bool, option("--pr", "Commit, push, and open a pull request.")] = False
    forge_api: Annotated[
        str | None, option("--forge-api URL", "Open pull requests through this API.")
    ] = None
    max_steps: Annotated[
        int, option("--max-steps N", "Allow this many model replies in a turn.", min=1)
    ] = 500
    max_tokens: Annotated[
        int | None, option("--max-tokens N", "Allow this many tokens in a turn.", min=1)
    ] = None
    context_window: Annotated[
        int | None, option("--context-window N", "Show the model at most N tokens.", min=12_000)
    ] = None
    idle_timeout: Annotated[
        str | None,
        option("--idle-timeout DURATION", "Hibernate the sandbox once idle this long, not 30m."),
    ] = None

    def prepare(self, options: SandboxFlags, upload: UploadFlags) -> Callable[[str], "Run"]:
        """Check all that can be checked, and return a function that makes the run from its task."""
        from pinfold.agent import Run
        from pinfold.agent.runs.run import prepared
        from pinfold.cli.changes.projects import trusted_config
        from pinfold.cli.commands.agent import creating
        from pinfold.sdk.sandbox.sync_sandbox import Sandbox
        from pinfold.workspace import Source, WorkspaceState
        from pinfold.workspace.projects.file import load_project
        from pinfold.workspace.transfer import repository_root

        self._check(options, upload)
        source = Source(self.repo, self.base, self.branch) if self.repo or self.branch else None
        state = WorkspaceState("pinfold", self.sandbox, self.workdir, source)
        project = None if self.sandbox or self.repo else load_project(repository_root("."))
        settings = prepared(self._settings(project.idle if project else None), state)
        if project:
            config = trusted_config(project, options, trust=upload.trust)
            yes = self.yes or self.upload
            return lambda task: creating.from_directory(task, settings, config, upload, yes=yes)
        if self.repo:
            return creating.cloning(settings, state, options)
        Sandbox.get(self.sandbox or "", client=connect())
        return lambda task: Run.create(task, state, settings)

    def _check(self, options: SandboxFlags, upload: UploadFlags) -> None:
        if self.sandbox and self.repo:
            raise UsageError("Give --sandbox or --repo, not both.")
        if self.sandbox and options != SandboxFlags():
            raise UsageError(
                "Flags such as --image, --env and --allow shape a new sandbox. Drop --sandbox."
            )
        if options.pausable and options.snapshot:
            raise UsageError(
                "--pausable would carry on any processes of --from-snapshot in the run's new "
                "files. Give one or the other."
            )
        if not self.repo and (self.base or self.push or self.pull_request or self.forge_api):
            raise UsageError("--base, --push, --pr and --forge-api need --repo.")
        if self.sandbox or self.repo:
            if self.upload or upload != UploadFlags():
                raise UsageError(
                    "--upload, --exclude, --include, --history and --trust are for uploading the "
                    "current directory."
                )
        elif self.workdir or self.branch:
            raise UsageError("--workdir and --branch need --sandbox or --repo.")
        if self.repo and not self.repo.startswith(("https://", "http://")):
            raise UsageError("--repo takes an https URL. For a local directory, run it from there.")

    def _settings(self, project_idle: str | None) -> "Settings":
        from pinfold.agent import Approvals, Settings
        from pinfold.sdk.transport.contexts import contexts_path

        own = contexts_path().with_name("approvals.toml")
        policy = self.approvals or (own if own.exists() else None)
        return Settings(
            model=self.model,
            base_url=self.base_url,
            subagent_model=self.subagent_model,
            context_window=self.context_window,
            max_steps=self.max_steps,
            max_tokens=self.max_tokens,
            approvals=Approvals.load(policy) if policy else Approvals(),
            unattended=self.yes or self.unattended,
            idle_timeout=parse_duration(self.idle_timeout or project_idle or "30m") / SECOND_MS,
            commit=self.commit,
            push=self.push,
            pull_request=self.pull_request,
            forge_api=self.forge_api,
        )


def run(
    task: Annotated[str, argument("TASK", "What to do, or - to read that from stdin.")],
    detach: Detach = False,
    as_json: AsEvents = False,
    *,
    flags: RunFlags,
    upload_flags: UploadFlags,
    options: Annotated[SandboxFlags, without(*NOT_FOR_RUNS)],
) -> int:
    """Have the agent do a task: on a copy of this directory, on a clone, or in a sandbox.

    The run outlives this command, and Ctrl-C asks whether to cancel it or detach. The exit code is
    0 when the turn finishes, 1 if it failed, 3 if it waits for you and there is no terminal, 4 when
    out of budget, 5 if it was cancelled, and 130 if you detached.
    """
    from pinfold.cli.commands.agent.following import Follower

    create = flags.prepare(options, upload_flags)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if task == "-" else task
    return Follower(create(text), as_json=as_json).launch(detach=detach)


def chat(
    run_id: Annotated[str | None, argument("RUN", "A run to go on with.")] = None,
    *,
    flags: RunFlags,
    upload_flags: UploadFlags,
    options: Annotated[SandboxFlags, without(*NOT_FOR_RUNS)],
) -> int:
    """Talk with the agent, turn by turn.

    Ctrl-C cancels a turn, and Ctrl-D leaves. A line that ends in a backslash goes on in the next.
    """
    from pinfold.agent import Run
    from pinfold.cli.commands.agent import following

    if run_id and (flags, options, upload_flags) != (RunFlags(), SandboxFlags(), UploadFlags()):
        raise UsageError("A run keeps the options that it was started with. Give only RUN.")
    if run_id:
        current = Run.get(run_id)
    else:
        create = flags.prepare(options, upload_flags)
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
    """Read the user's next message, or return None if they leave."""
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
