"""`Run` is the handle by which any process creates, watches and steers a run."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pinfold.agent import providers
from pinfold.agent.journal import Event, public
from pinfold.agent.runs import store
from pinfold.agent.runs.steps import Rewind, Step, steps_of
from pinfold.agent.settings import Settings
from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.protocol.work_marks import run_sandbox_name
from pinfold.workspace import WorkspaceOptions, WorkspaceState

_POLL_SECONDS = 0.04
_DISMISS_SECONDS = 30
_MAX_MESSAGE = 1_000_000


@dataclass(frozen=True)
class Report:
    """A report gives a run's current `status`. Its other fields are from the last turn's end.

    `status` is `running`, `waiting` (for what is in `pending`), `finished`, `cancelled`,
    `exhausted` (its budget), `failed`, `rewound` (to the middle of a turn), or `interrupted`: there
    is work, and no process to do it.
    """

    status: str
    reason: str | None = None
    text: str = ""
    pending: Sequence[Mapping[str, Any]] = ()
    changes: Sequence[Mapping[str, Any]] | None = None
    pull_request: str | None = None
    usage: Mapping[str, int] = field(default_factory=dict)


class Run:
    """A run is a conversation with the agent, saved step by step. Use `create`, `get` or `list`.

    `send`, `approve`, `decline`, `answer`, `cancel` and `resume` only queue a request. To have it
    handled, call `start`, which starts a worker process, or `drive`, which works in this process.
    """

    def __init__(self, directory: Path) -> None:
        self._folder = store.RunDirectory(directory)
        header = self._folder.header
        self.id: str = directory.name
        self.task: str = header["task"]
        self.created_at = datetime.fromtimestamp(header["created"], UTC)
        self.settings = Settings._from_json(header["settings"])

    @classmethod
    def create(cls, task: str, workspace: WorkspaceState, settings: Settings | None = None) -> Self:
        """Save a new run. Nothing happens until `start` or `drive`.

        A `workspace` with no name is made for the run, and a repository gets a branch for it.
        """
        return cls._create(store.new_id(), task, workspace, settings or Settings())

    @classmethod
    def _create(
        cls, run_id: str, task: str, workspace: WorkspaceState, settings: Settings, **header: Any
    ) -> Self:
        check_message(task)
        settings = prepared(settings, workspace)
        header = {"task": task, "owned": not workspace.name, **header}
        workspace = named_for(run_id, workspace)
        header |= {"workspace": workspace.to_json(), "settings": settings._to_json()}
        run = cls(store.create(run_id, header))
        run.send(task)
        return run

    @classmethod
    def get(cls, run_id: str) -> Self:
        """Find a run by its id, or by the start of its id."""
        return cls(store.find(run_id))

    @classmethod
    def list(cls) -> Sequence[Self]:
        """List this user's runs, the newest first."""
        runs = [cls(store.home() / "runs" / run_id) for run_id in store.run_ids()]
        return sorted(runs, key=lambda run: run.created_at, reverse=True)

    @property
    def workspace(self) -> WorkspaceState:
        """The latest state of the run's workspace, which `pinfold.workspace.connect` takes."""
        saved = self._folder.journal().last("_state", "_branch")
        return WorkspaceState.from_json(
            saved["state"] if saved else self._folder.header["workspace"]
        )

    def report(self) -> Report:
        # The order matters: a driver records `running`, then reads its inbox, then unlocks.
        is_driven, has_unread = self._folder.is_driven(), self._folder.has_unread()
        last = self._folder.journal().last("status") or {"status": "running"}
        if has_unread or last["status"] == "running":
            return Report("running" if is_driven or self._folder.is_driven() else "interrupted")
        return Report(**{name: last[name] for name in Report.__dataclass_fields__})

    def events(self, *, follow: bool = False) -> Iterator[Event]:
        """Yield every event so far. With `follow`, go on until the run stops running."""
        journal = self._folder.journal()
        while True:
            is_last = not follow or self.report().status != "running"
            yield from filter(None, map(public, journal.read()))
            if is_last:
                return
            time.sleep(_POLL_SECONDS)

    def wait(self) -> Report:
        """Wait until the run stops running, and return its report."""
        while (report := self.report()).status == "running":
            time.sleep(_POLL_SECONDS)
        return report

    def start(self) -> None:
        """Start a worker process, which outlives this one, unless the run has a driver."""
        from pinfold.agent.runs import worker  # It needs asyncio, which is slow to import.

        if not self._folder.is_driven():
            worker.spawn(self._folder)

    async def drive(self, options: WorkspaceOptions | None = None) -> Report:
        """Work in this process until the run stops running. Cancelling leaves it `interrupted`."""
        from pinfold.agent.runs.driver import Driver  # It takes seconds to import.

        with self._claimed():
            async with aclosing(Driver(self._folder, options or WorkspaceOptions())) as driver:
                await driver.work()
                while not self._folder.release(unless_unread=True):
                    await driver.work()
        return self.report()

    def send(self, text: str) -> None:
        """Queue a message for the model's next step, declining pending approvals and questions."""
        check_message(text)
        self._folder.post("message", text=text)

    def approve(self, call: str | None = None) -> None:
        """Approve a call that waits. `call` picks one of `Report.pending` if there are several."""
        self._reply(self._pending(call, "approval"), approved=True)

    def decline(self, call: str | None = None, *, reason: str | None = None) -> None:
        """Refuse an approval or a question. The model is told, and goes on."""
        self._reply(self._pending(call), approved=False, text=reason)

    def answer(self, *answers: str, call: str | None = None) -> None:
        """Answer the model's questions, with one text for each."""
        prompt = self._pending(call, "question")
        if len(answers) != (count := len(prompt["questions"])):
            raise InvalidRequestError(f"Give one answer for each question: {count} in all.")
        self._reply(prompt, approved=True, answers=answers)

    def cancel(self) -> None:
        """End the turn and kill its command. Background commands and files stay."""
        if self.report().status in ("running", "waiting", "interrupted"):
            self._folder.post("cancel")

    def resume(self) -> None:
        """Ask a failed, cancelled, exhausted or rewound run to continue, with a fresh budget."""
        if self.report().status in ("failed", "cancelled", "exhausted", "rewound"):
            self._folder.post("resume")

    def steps(self) -> Sequence[Step]:
        """List the steps in the order they were taken, with those that a rewind has left."""
        from pinfold.agent.history import History

        return steps_of(History(self._folder.journal(), self._folder.attachments()))

    async def rewind(self, step: int, options: WorkspaceOptions | None = None) -> Rewind:
        """Take the files and the conversation back to the end of a step. `send` or `resume` next.

        Raises `ConflictError` if the run is running, if the step has no checkpoint, or if only
        `branch` can go there. If this is cut short, the next `drive` or `start` finishes it.
        """
        from pinfold.agent.runs import rewinding

        with self._claimed():
            await rewinding.rewind(self._folder, step, options or WorkspaceOptions())
            return self._last_rewind()

    async def branch(self, step: int, options: WorkspaceOptions | None = None) -> Self:
        """Make a new run from the end of a step, with a sandbox and a git branch of its own.

        This run stays as it is, and must not be running. The new one waits as after `rewind`.
        """
        from pinfold.agent.runs import rewinding

        with self._claimed():
            directory = await rewinding.branch(self._folder, step, options or WorkspaceOptions())
        return type(self)(directory)

    def delete(self, options: WorkspaceOptions | None = None) -> None:
        """Delete a run that is not running, with its history and checkpoints. Its workspace stays.

        The checkpoint that the workspace would resume from goes once that no longer needs it.
        """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        from pinfold.workspace.checkpoints import discard_all

        # It takes a thread, since the caller may be in an event loop of its own.
        with self._claimed(), ThreadPoolExecutor(1) as pool:
            discarding = discard_all(self.workspace, options or WorkspaceOptions())
            pool.submit(asyncio.run, discarding).result()
            self._folder.remove()

    def _last_rewind(self) -> Rewind:
        event = self._folder.journal().last("rewind") or {}
        return Rewind(**{name: event[name] for name in Rewind.__dataclass_fields__})

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Hold the run's lock, making an idle worker exit. Raise if the run is running."""
        deadline = time.monotonic() + _DISMISS_SECONDS
        with self._folder.dismissing():
            while not self._folder.claim():
                last = self._folder.journal().last("status")
                if not last or last["status"] == "running" or time.monotonic() > deadline:
                    raise ConflictError(f"Run {self.id} is running. Wait for it, or cancel it.")
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._folder.release()

    def _pending(self, call: str | None, kind: str | None = None) -> Mapping[str, Any]:
        last = self._folder.journal().last("status") or {}
        fitting: Sequence[Event] = [
            prompt
            for prompt in last.get("pending", ())
            if call in (None, prompt["call"]) and kind in (None, prompt["type"])
        ]
        if not fitting:
            which = f" {call}" if call else ""
            raise NotFoundError(f"Run {self.id} waits for no {kind or 'answer'}{which}.")
        if len(fitting) > 1:
            calls = ", ".join(prompt["call"] for prompt in fitting)
            raise InvalidRequestError(f"Several calls wait. Name one of them: {calls}.")
        return fitting[0]

    def _reply(self, prompt: Mapping[str, Any], **reply: object) -> None:
        self._folder.post("answer", call=prompt["call"], **{"text": None, "answers": None, **reply})


def named_for(run_id: str, workspace: WorkspaceState) -> WorkspaceState:
    """Give the workspace, and the branch of its clone, the run's names unless they have others."""
    if (source := workspace.source) and source.repo and not source.new_branch:
        source = replace(source, new_branch=f"pinfold/{run_id}")
    return replace(workspace, name=workspace.name or run_sandbox_name(run_id), source=source)


def prepared(settings: Settings, workspace: WorkspaceState) -> Settings:
    """Fill in the settings' defaults, and raise now for what is sure to fail later."""
    settings = settings._completed()
    for model in filter(None, (settings.model, settings.subagent_model)):
        providers.api_key(model, settings.base_url)
    if settings.push and not (workspace.source and workspace.source.repo):
        raise InvalidRequestError("To push or open a pull request, start from a repository's URL.")
    if settings.pull_request and not providers.git_token(workspace.source):
        raise InvalidRequestError("A pull request needs a token. Set PINFOLD_GIT_PASSWORD.")
    return settings


def check_message(text: str) -> None:
    if not text.strip():
        raise InvalidRequestError("The message is empty. Say what the agent is to do.")
    if len(text) > _MAX_MESSAGE:
        raise InvalidRequestError(f"A message may have {_MAX_MESSAGE:,} characters.")
    if text.encode(errors="replace").decode() != text:
        raise InvalidRequestError("The message is not valid Unicode. Send it as UTF-8.")
