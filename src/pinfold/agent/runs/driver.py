"""Does a run's work, in the one process that holds the run's lock."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack
from functools import partial

from pinfold.agent.delivery.stages import Delivery
from pinfold.agent.history import MAIN, History
from pinfold.agent.journal import Event
from pinfold.agent.loop.calls import Pause, key_of
from pinfold.agent.loop.conversation import Conversation
from pinfold.agent.runs.store import RunDirectory
from pinfold.agent.settings import Settings
from pinfold.agent.workspace_keeper import WorkspaceKeeper
from pinfold.model.errors import PinfoldError
from pinfold.workspace import WorkspaceOptions

_POLL_SECONDS = 0.1
_HIBERNATION_MARGIN = 60
_SUPERSEDED: Event = {"approved": False, "text": "They sent a message instead.", "answers": None}

_log = logging.getLogger("pinfold.agent")


class Driver:
    """The driver reads a run's inbox, runs its turns, and records how each one ended."""

    def __init__(self, folder: RunDirectory, options: WorkspaceOptions) -> None:
        self._folder, self._id = folder, folder.directory.name
        self._settings = Settings._from_json(folder.header["settings"])
        self._history = History(folder.journal(), folder.attachments())
        self._keeper = WorkspaceKeeper.of(self._history, folder.header, options)

    async def aclose(self) -> None:
        await self._keeper.aclose()

    async def work(self) -> None:
        """Run turns until the user is needed. Cancelling this task has the effect of a crash."""
        while self._history.status == "running" or self._has_new_work():
            if self._history.status != "running":
                self._history.record("status", status="running")
            await self._keeper.end_turn(*await self._turn())

    async def serve(self) -> None:
        """Run turns as input comes. On idle timeout, stop the workspace and release the lock."""
        while True:
            await self.work()
            # What failed may be this process's key or token, so the next try gets a new process.
            if self._history.status != "failed" and self._keeper.is_connected:
                await self._idle()
            if self._folder.release(unless_unread=True):
                return

    def _has_new_work(self) -> bool:
        """Tell whether the inbox calls for a turn. An answer that came too late is dropped."""
        for name, item in self._folder.unread():
            if item["type"] != "answer" or self._is_awaited(item):
                return True
            self._folder.discard(name)
        return False

    def _is_awaited(self, answer: Event) -> bool:
        return any(prompt["call"] == answer["call"] for prompt in self._history.pending)

    async def _idle(self) -> None:
        deadline = time.time() + self._settings.idle_timeout
        if self._folder.header["owned"]:
            await self._keeper.extend(self._settings.idle_timeout + _HIBERNATION_MARGIN)
        while not self._folder.has_unread() and not self._folder.is_dismissed():
            if time.time() >= deadline:
                await self._keeper.hibernate()
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _turn(self) -> tuple[str, str | None]:
        try:
            self._read_inbox(messages=True)
            if not self._history.cancelling:
                await self._watch(asyncio.create_task(self._advance()))
            if not self._history.cancelling:
                return "finished", None
            return "cancelled", await self._cancel()
        except Pause as pause:
            return pause.status, pause.reason
        except PinfoldError as error:
            return "failed", error.message
        except Exception as error:
            _log.exception("The run failed.")
            return "failed", f"Unexpected {type(error).__name__}: {error}"

    async def _watch(self, work: "asyncio.Task[None]") -> None:
        """Wait for `work`, while keeping the workspace awake and watching for a cancel."""
        keep_awake = asyncio.create_task(self._keeper.keep_awake())
        try:
            while not (work.done() or self._history.cancelling):
                await asyncio.wait([work], timeout=_POLL_SECONDS)
                self._read_inbox(messages=False)
        finally:
            work.cancel()
            keep_awake.cancel()
            await asyncio.gather(work, keep_awake, return_exceptions=True)
        if not self._history.cancelling:
            work.result()

    async def _advance(self) -> None:
        history, keeper = self._history, self._keeper
        if history.rewinding:
            await keeper.wake()
        if history.pending and not any(call.answer for call in history.open_calls.values()):
            raise Pause("waiting")  # Waiting for an answer is no reason to wake the workspace.
        async with AsyncExitStack() as stack:
            take_messages = partial(self._read_inbox, messages=True)
            loop = Conversation(self._id, self._settings, history, keeper, stack, take_messages)
            keeper.has_changed = True  # The user may have been at work since the last turn.
            await keeper.wake()
            if history.baseline is None:
                await keeper.record_baseline()
            while True:
                await loop.converse()
                await keeper.checkpoint(now=True)
                await Delivery(self._id, self._settings, history, keeper, loop.model).deliver()
                if history.main.is_done:
                    return

    def _read_inbox(self, *, messages: bool) -> None:
        """Move the inbox's items into the history.

        The user's messages are left in the inbox, unless `messages` is set or it holds a cancel.
        """
        history, unread = self._history, list(self._folder.unread())
        cancels = [name for name, item in unread if item["type"] == "cancel"]
        for name, item in unread:
            if history.cancelling:
                return  # What came later is for the next turn.
            is_message = item["type"] == "message"
            if is_message and not (messages or cancels):
                continue
            if name not in history.inbox_taken:
                self._take(name, item)
            self._folder.discard(name)

    def _take(self, name: str, item: Event) -> None:
        history = self._history
        if item["type"] == "message":
            for prompt in history.pending:
                history.record("answer", call=prompt["call"], **_SUPERSEDED)
            history.record("user", agent=MAIN, text=item["text"], _mail=name)
        elif item["type"] == "cancel":
            history.record("_cancel", _mail=name)
        elif item["type"] == "answer" and self._is_awaited(item):
            history.record("answer", **{field: item[field] for field in ("call", *_SUPERSEDED)})

    async def _cancel(self) -> str | None:
        """Kill the open calls and record them as cancelled. Return a warning if a kill fails."""
        calls, problem = list(self._history.open_calls.values()), None
        try:
            for call in calls:
                if call.started_in is not None:
                    await self._keeper.wake()
                    await self._keeper.workspace.cancel(key_of(self._id, self._history, call))
        except PinfoldError as error:
            problem = f"Its command may still be running: {error.message}"
        for call in reversed(calls):
            how = "before it began" if call.started_in is None else "and it may be part done"
            fields: Event = {"agent": call.agent, "call": call.id, "tool": call.tool, "ok": False}
            self._history.record("tool_result", **fields, text=f"The user cancelled this, {how}.")
        return problem
