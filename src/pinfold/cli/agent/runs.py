"""The commands that take a run which exists."""

from typing import TYPE_CHECKING, Annotated

import typer

from pinfold.cli.agent import options
from pinfold.cli.display import ago, complain, print_json, print_table
from pinfold.cli.options import AsJson
from pinfold.model.errors import InvalidRequestError

if TYPE_CHECKING:
    from pinfold.agent import Run

_TASK_WIDTH = 60


def get_run(run_id: str) -> "Run":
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


def show(run_id: options.RunId, as_json: options.Events = False) -> None:
    """Print all that a run has done so far."""
    from pinfold.cli.agent.following import Follower

    follower = Follower(get_run(run_id), as_json=as_json)
    follower.sum_up(follower.catch_up())


def attach(run_id: options.RunId, as_json: options.Events = False) -> int:
    """Replay a run, then follow it."""
    from pinfold.cli.agent.following import Follower

    return Follower(get_run(run_id), as_json=as_json).finish()


def resume(
    run_id: options.RunId,
    message: Annotated[
        str | None, typer.Argument(metavar="[MESSAGE]", help="More for the agent to do.")
    ] = None,
    detach: options.Detach = False,
    as_json: options.Events = False,
) -> int:
    """Go on with a run: where it was stopped or killed, or with a new message."""
    from pinfold.cli.agent.following import Follower

    run = get_run(run_id)
    follower = Follower(run, as_json=as_json, replay=False)
    if message is not None:
        run.send(message)
    elif run.report().status == "finished":
        raise InvalidRequestError(f"Run {run.id} has finished. To go on, add a message.")
    else:
        run.resume()
    return follower.launch(detach=detach)


def cancel(run_id: options.RunId) -> None:
    """End a run's turn and kill its command. It can be resumed."""
    from pinfold.cli.agent.following import start

    run = get_run(run_id)
    run.cancel()
    if run.report().status == "interrupted":
        start(run)
    if (report := run.wait()).status != "cancelled":
        complain(f"There was nothing to cancel: the run is {report.status}.")
    elif report.reason:
        complain(report.reason)


def approve(run_id: options.RunId, call: options.CallId = None) -> None:
    """Allow the call that a run waits with."""
    from pinfold.cli.agent.following import start

    (run := get_run(run_id)).approve(call)
    start(run)


def decline(
    run_id: options.RunId,
    reason: Annotated[str | None, typer.Argument(metavar="[REASON]", help="For the agent.")] = None,
    call: options.CallId = None,
) -> None:
    """Refuse the call or the question that a run waits with."""
    from pinfold.cli.agent.following import start

    (run := get_run(run_id)).decline(call, reason=reason)
    start(run)


def answer(
    run_id: options.RunId,
    answers: Annotated[
        list[str],
        typer.Argument(metavar="ANSWER", help="For each question, options' numbers or words."),
    ],
) -> None:
    """Answer the questions that a run waits with."""
    from pinfold.cli.agent.following import in_words, start

    run = get_run(run_id)
    asked = next((each["questions"] for each in run.report().pending if "questions" in each), ())
    run.answer(*(map(in_words, asked, answers) if len(asked) == len(answers) else answers))
    start(run)
