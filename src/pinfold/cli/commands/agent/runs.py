"""The commands that list, follow, resume, cancel and answer the agent's runs."""

from typing import TYPE_CHECKING, Annotated

from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import ago, notify, print_json, print_table
from pinfold.model.errors import InvalidRequestError

if TYPE_CHECKING:
    from pinfold.agent import Run

RunId = Annotated[str, argument("RUN", "The id of the run, or the start of it.")]
CallId = Annotated[str | None, option("--call ID", "Choose the call, if several are waiting.")]
AsEvents = Annotated[bool, option("--json", "Print each event as a line of JSON.")]
Detach = Annotated[bool, option("--detach -d", "Print the run's id, and leave it running.")]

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


def show(run_id: RunId, as_json: AsEvents = False) -> None:
    """Print all that a run has done so far."""
    from pinfold.cli.commands.agent.following import Follower

    follower = Follower(get_run(run_id), as_json=as_json)
    follower.sum_up(follower.catch_up())


def attach(run_id: RunId, as_json: AsEvents = False) -> int:
    """Replay a run, then follow it. The exit codes are those of `pinfold agent run`."""
    from pinfold.cli.commands.agent.following import Follower

    return Follower(get_run(run_id), as_json=as_json).finish()


def resume(
    run_id: RunId,
    message: Annotated[str | None, argument("[MESSAGE]", "More for the agent to do.")] = None,
    detach: Detach = False,
    as_json: AsEvents = False,
) -> int:
    """Go on with a run after a kill, a failure, a cancel or a spent budget, or with a message.

    A running agent sees the message at its next step. The exit codes are those of `pinfold agent
    run`.
    """
    from pinfold.cli.commands.agent.following import Follower

    run = get_run(run_id)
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

    run = get_run(run_id)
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

    (run := get_run(run_id)).approve(call)
    start(run)


def decline(
    run_id: RunId,
    reason: Annotated[str | None, argument("[REASON]", "What to tell the agent.")] = None,
    call: CallId = None,
) -> None:
    """Refuse the tool call or the question for which a run is waiting."""
    from pinfold.cli.commands.agent.following import start

    (run := get_run(run_id)).decline(call, reason=reason)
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

    run = get_run(run_id)
    asked = next((each["questions"] for each in run.report().pending if "questions" in each), ())
    run.answer(*(map(resolve_answer, asked, answers) if len(asked) == len(answers) else answers))
    start(run)
