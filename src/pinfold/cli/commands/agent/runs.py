"""Defines the `agent` group, with the commands that follow a run, answer it and take its work."""

from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from pinfold.cli.changes.options import ApplyFlags, DiffFlags, Force, Paths, YesUnlessUnapplied
from pinfold.cli.commands.agent import starting
from pinfold.cli.commands.agent.starting import AsEvents, Detach
from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson, Yes
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import ago, counted, notify, print_json, print_table
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import InvalidRequestError, NotFoundError

if TYPE_CHECKING:
    from pinfold.agent import Run, Step

RunId = Annotated[str, argument("RUN", "The id of the run, or the start of it.")]
CallId = Annotated[str | None, option("--call ID", "Choose the call, if several are waiting.")]

_TASK_WIDTH = 60


def _get_run(run_id: str) -> "Run":
    from pinfold.agent import Run

    return Run.get(run_id)


def ls(as_json: AsJson = False) -> None:
    """List runs, the newest first."""
    from pinfold.agent import Run

    runs = [(run, run.report()) for run in Run.list()]
    if as_json:
        print_json(
            [
                {"id": run.id, "task": run.task, "created": run.created_at.timestamp()}
                | {"model": run.settings.model, "workspace": run.workspace.name, **vars(report)}
                for run, report in runs
            ]
        )
        return
    rows = (
        (run.id, report.status, ago(run.created_at), run.workspace.name or "", _brief(run.task))
        for run, report in runs
    )
    print_table(("RUN", "STATUS", "STARTED", "SANDBOX", "TASK"), rows)


def _brief(task: str) -> str:
    line = " ".join(task.split())
    return line if len(line) <= _TASK_WIDTH else f"{line[: _TASK_WIDTH - 1]}…"


def show(run_id: RunId, as_json: AsEvents = False) -> None:
    """Print all that a run has done so far."""
    from pinfold.cli.commands.agent.following import Follower

    follower = Follower(_get_run(run_id), as_json=as_json)
    follower.sum_up(follower.catch_up())


def attach(run_id: RunId, as_json: AsEvents = False) -> int:
    """Replay a run, then follow it. The exit codes are those of `pinfold agent run`."""
    from pinfold.cli.commands.agent.following import Follower

    return Follower(_get_run(run_id), as_json=as_json).finish()


def resume(
    run_id: RunId,
    message: Annotated[str | None, argument("MESSAGE", "More for the agent to do.")] = None,
    detach: Detach = False,
    as_json: AsEvents = False,
) -> int:
    """Go on with a run after a kill, a failure, a cancel, a rewind or a spent budget.

    A finished run needs a message, and a running one sees it at its next step. The exit codes are
    those of `pinfold agent run`.
    """
    from pinfold.cli.commands.agent.following import Follower

    run = _get_run(run_id)
    follower = Follower(run, as_json=as_json, replay=False)
    if message is not None:
        run.send(message)
    elif run.report().status == "finished":
        raise InvalidRequestError(f"Run {run.id} has finished. To go on, add a message.")
    else:
        run.resume()
    return follower.launch(detach=detach)


def cancel(run_id: RunId) -> None:
    """End a run's turn and kill its command, but not background ones. It can be resumed."""
    from pinfold.cli.commands.agent.following import start

    run = _get_run(run_id)
    run.cancel()
    if run.report().status == "interrupted":
        start(run)
    if (report := run.wait()).status != "cancelled":
        notify(f"There was nothing to cancel: the run is {report.status}.")
    elif report.reason:
        notify(report.reason)


def approve(run_id: RunId, call: CallId = None) -> None:
    """Allow the tool call for which a run is waiting."""
    from pinfold.cli.commands.agent.following import start

    (run := _get_run(run_id)).approve(call)
    start(run)


def decline(
    run_id: RunId,
    reason: Annotated[str | None, argument("REASON", "What to tell the agent.")] = None,
    call: CallId = None,
) -> None:
    """Refuse the tool call or the question for which a run is waiting."""
    from pinfold.cli.commands.agent.following import start

    (run := _get_run(run_id)).decline(call, reason=reason)
    start(run)


def answer(
    run_id: RunId,
    answers: Annotated[
        list[str],
        argument("ANSWER", "For each question, the numbers of options or your own words."),
    ],
) -> None:
    """Answer the questions for which a run is waiting."""
    from pinfold.cli.commands.agent.following import resolve_answer, start

    run = _get_run(run_id)
    asked = next((each["questions"] for each in run.report().pending if "questions" in each), ())
    run.answer(*(map(resolve_answer, asked, answers) if len(asked) == len(answers) else answers))
    start(run)


def steps(run_id: RunId, as_json: AsJson = False) -> None:
    """List a run's steps, and which of them it can be rewound to.

    A step in brackets is not in the present conversation, since the run was rewound past it.
    """
    found = _get_run(run_id).steps()
    if as_json:
        print_json([asdict(step) | {"time": step.time.timestamp()} for step in found])
        return
    rows = (
        (
            step.number if step.is_current else f"({step.number})",
            step.parent,
            step.saved,
            ago(step.time),
            _describe(step),
        )
        for step in found
    )
    print_table(("STEP", "AFTER", "SAVED", "WHEN", "WHAT"), rows)


def _describe(step: "Step") -> str:
    from pinfold.cli.commands.agent.rendering import subject_of

    parts = [f"> {_brief(message)}" for message in step.messages[-1:]]
    if step.kind == "left":
        parts.append("As it was before a rewind")
    elif step.calls:
        first, *more = step.calls
        what = _brief(f"{first['tool']} {subject_of(first['arguments'])}")
        parts.append(what + (f", and {counted(len(more), 'more call')}" if more else ""))
    elif step.text:
        parts.append(_brief(step.text))
    return "  ".join(parts)


def rewind(
    run_id: RunId,
    step: Annotated[int, argument("STEP", "A number from `pinfold agent steps`.")],
    branch: Annotated[
        bool, option("--branch", "Leave the run as it is, and make a new one from that step.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Take a run's files and conversation back to the end of a step.

    The state that it leaves becomes a step too, so a rewind can be undone. A run that was started
    with --pausable gets its processes back as well. With --branch, this prints the new run's id.
    """
    import asyncio

    from pinfold.cli.commands.agent import branches, directory
    from pinfold.cli.commands.agent.rendering import rewind_lines

    run = _get_run(run_id)
    if run.workspace.type == "pinfold":
        connect()
    if branch:
        run = asyncio.run(run.branch(step))
    else:
        asyncio.run(run.rewind(step))
    done = asdict(run._last_rewind())
    if directory.is_upload(run) and branches.has_applied(branches.link_of(run)):
        applied = (
            f"Your directory keeps what you have applied. `pinfold agent diff {run.id}` shows how "
            f"step {step} differs from that, and an apply brings it to that step."
        )
        done["warnings"] = [*done["warnings"], applied]
    if as_json:
        print_json({"id": run.id, **done})
        return
    if branch:
        print(run.id)
    for line in rewind_lines(done):
        notify(line)
    if done["left"] is not None:
        notify(f"To undo this: pinfold agent rewind {run.id} {done['left']}")
    status = run.report().status
    how = {"waiting": f"attach {run.id}", "finished": f'resume {run.id} "MESSAGE"'}
    notify("To go on: pinfold agent " + how.get(status, f'resume {run.id} ["MESSAGE"]'))


def diff(run_id: RunId, flags: DiffFlags) -> None:
    """Show the changes to an uploaded directory that you have not taken yet."""
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.branches import link_of
    from pinfold.cli.commands.agent.directory import sandbox_of

    run = _get_run(run_id)
    review.show_diff(link_of(run), sandbox_of(run), flags)


def apply(
    run_id: RunId,
    paths: Paths = None,
    *,
    flags: ApplyFlags,
    yes: Yes = False,
    as_json: AsJson = False,
) -> int:
    """Merge a run's changes into the directory that it started from.

    The exit code is 1 for a conflict, and 3 if a change was left out.
    """
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.branches import link_of
    from pinfold.cli.commands.agent.directory import sandbox_of

    run = _get_run(run_id)
    outcome = review.apply(link_of(run), sandbox_of(run), paths, flags, yes=yes)
    return review.report_apply(outcome, dry_run=flags.dry_run, as_json=as_json)


def undo(run_id: RunId, yes: Yes = False, as_json: AsJson = False) -> int:
    """Take back a run's latest apply. It asks only if you have edited those files since."""
    from pinfold.cli.changes import review
    from pinfold.cli.commands.agent.branches import link_of, undoing_for_branches

    link = link_of(_get_run(run_id))
    with undoing_for_branches(link):
        outcome = review.undo(link, yes=yes)
    return review.report(outcome, as_json=as_json)


def rm(run_id: RunId, yes: YesUnlessUnapplied = False, force: Force = False) -> None:
    """Delete a run's transcript and checkpoints, and the sandbox that was made for it."""
    import asyncio

    from pinfold.cli.changes.unapplied import refusing_to_lose_work
    from pinfold.cli.commands.agent import branches, directory
    from pinfold.workspace import WorkspaceOptions
    from pinfold.workspace.backends.sandbox import SandboxWorkspace

    run = _get_run(run_id)
    state = run.workspace
    has_sandbox = run._folder.header["owned"] and state.type == "pinfold"
    if not (yes or force):
        also = f", and the sandbox {state.name}" if has_sandbox else ""
        require_yes(f"Delete run {run.id}{also}?", otherwise="Nothing was deleted.")
    with run._claimed():
        branches.link_branches()
        state = run.workspace  # The run may have moved on while the question was open.
        if has_sandbox and not force and (sandbox := directory.find_sandbox(run)):
            with refusing_to_lose_work(sandbox.name):
                directory.require_delivered(run, sandbox)
        if has_sandbox and state.data:  # Connecting a workspace would resume or restore it first.
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete())
        elif has_sandbox and (sandbox := directory.find_sandbox(run)):  # The run died mid-clone.
            sandbox.delete(missing_ok=True)
        elif state.type == "pinfold" and state.data:
            connect()
            asyncio.run(SandboxWorkspace(state, WorkspaceOptions()).delete_checkpoints())
        if directory.is_upload(run):
            with suppress(NotFoundError):
                directory.link_of(run).forget()
        run._folder.remove()


agent = Group(
    "Run a coding agent that works in a sandbox.",
    *(starting.run, starting.chat, ls, show, attach, resume, cancel),
    *(approve, decline, answer, steps, rewind, diff, apply, undo, rm),
)
