"""A thread is fitted into its model's window: old output is elided, then old steps summarised.

Both invalidate the provider's prompt cache, so they happen seldom and free much. Otherwise each
request only appends to the previous one, as the cache requires. Attachments go with the output
that is elided, or sooner if a request has no more room for them.
"""

import json
from collections.abc import Iterator, Sequence

from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ToolReturnPart,
    UserPromptPart,
)

from pinfold.agent.history import MAIN, Call, History, Step
from pinfold.agent.journal import Event
from pinfold.agent.llm import vision
from pinfold.agent.llm.models import Model, Prompt, token_counts

_FULL, _ROOMY, _RECENT = 0.75, 0.5, 0.15
_LEAST_TOKENS_PER_BYTE = 1 / 6  # Some servers count only what they had not cached.
_KEPT_WHEN_ELIDED = 240
_FRAMING = 80
_ITEM_BYTES_PER_TOKEN = 0.6
"""Sets the cap on a message or a step's results: a fifth of the window, at 3 bytes a token."""
_STEP_ATTACHMENTS = 0.4
"""The share of the window that one step's attachments may take. Any one picture fits in it."""
_BYTES_PER_ATTACHMENT_TOKEN = 4
_GONE = "[The picture or PDF is no longer shown. Get it again if you need it.]"
_NO_ROOM = "[A picture or PDF is not shown, for lack of room. Ask for fewer, or fewer pages.]"
_REFUSED = (
    "[The picture or PDF is not shown, because your provider refused the request: {}. A file of "
    "this step may be damaged, or you may be unable to see such files. Do not guess at it.]"
)
_SUMMARISE = (
    "Your context is nearly full, and the conversation so far is about to be replaced by your "
    "summary of it. Write that summary now, and call no tool. Cover what the user wants, with "
    "every constraint; what is done; what you learnt; the files, commands and running processes "
    "that matter; and what is left."
)


class ContextWindow:
    """This builds the messages of one thread's next request, within its model's window."""

    def __init__(self, history: History, agent: str, model: Model, prompt: Prompt) -> None:
        self._history, self._agent, self._model, self._prompt = history, agent, model, prompt
        self._thread = history.threads[agent]
        self._window = min(model.window, self._thread.window or model.window)
        self._item_limit = int(self._window * _ITEM_BYTES_PER_TOKEN)

    def request_size(self) -> int:
        return self._prompt.size + sum(map(self._size, [self._thread.summary, *self._thread.items]))

    async def make_room(self) -> None:
        """Compact the thread if it nearly fills the window."""
        self._make_room_for_attachments()
        if self._share(self.request_size()) <= _FULL:
            return
        old = self._old_items()
        numbers = [item.number for item in old if isinstance(item, Step)]
        if not numbers:
            return
        if numbers[-1] > self._thread.elided_through:
            self._history.record(
                "compaction", agent=self._agent, kind="elided", _through=numbers[-1]
            )
        if self._share(self.request_size()) > _ROOMY:
            await self._summarise(old)

    def shrink(self) -> None:
        """Record a smaller window, because the provider refused the request as too long."""
        tokens = min(self._share(self.request_size()), 1) * self._window * _FULL
        self._history.record("_window", agent=self._agent, tokens=int(tokens))

    def withdraw_attachments(self, refusal: str) -> None:
        """Take attachments out of a request that was refused, or every later one would be too.

        The earlier steps' go first, since a server may take only so many, and then the latest's.
        """
        *earlier, latest = filter(self._shown, self._thread.steps_with_attachments)
        if earlier:
            self._detach(earlier[-1])
            return
        self._detach(latest, refusal.rstrip("."))
        text = f"The model goes on without a picture or PDF, as its provider refused it: {refusal}"
        self._history.record("notice", kind="warning", text=text)

    def _make_room_for_attachments(self) -> None:
        """If a request cannot hold all the attachments, keep the latest, in half of its room."""
        steps = self._thread.steps_with_attachments
        if vision.load([each for step in steps for each in step.attachments]) <= 1:
            return
        kept = steps.pop().attachments
        for step in reversed(steps):
            kept += step.attachments
            if vision.load(kept) > _ROOMY:
                self._detach(step)
                return

    def _detach(self, through: Step, refusal: str | None = None) -> None:
        self._history.record("_detach", agent=self._agent, through=through.number, refusal=refusal)

    def _shown(self, step: Step) -> list[Event]:
        """Return the first of a step's attachments, as many as there is room for."""
        shown: list[Event] = []
        for attachment in step.attachments:
            more = [*shown, attachment]
            if vision.load(more) > 1 or vision.tokens(more) > self._window * _STEP_ATTACHMENTS:
                break
            shown = more
        return shown

    def _share(self, size: int) -> float:
        return size * max(self._thread.tokens_per_byte, _LEAST_TOKENS_PER_BYTE) / self._window

    def _old_items(self) -> list[Step | str]:
        """Return the items that may be compacted: all but the last step and a few before it."""
        items, size = self._thread.items, 0
        steps = [position for position, item in enumerate(items) if isinstance(item, Step)]
        for position in reversed(range(len(items))):
            size += self._size(items[position])
            if steps and position < steps[-1] and self._share(size) > _RECENT:
                return items[: position + 1]
        return []

    async def _summarise(self, old: list[Step | str]) -> None:
        messages = self.messages([*old, _SUMMARISE])
        reply = await self._model.ask(self._prompt, messages)
        parts = [f"[Summary of the conversation so far]\n{self._clipped(reply.text or '')}"]
        if self._thread.task not in self._thread.items[len(old) :]:
            parts.append(f"[The latest request]\n{self._clipped(self._thread.task)}")
        if self._agent == MAIN and self._history.todos:
            parts.append(f"[The to-do list]\n{json.dumps(self._history.todos)}")
        self._history.record(
            "compaction",
            agent=self._agent,
            kind="summarised",
            text="\n\n".join(parts),
            usage=token_counts(reply),
            _items=len(old),
        )

    def _size(self, item: Step | str) -> int:
        """Estimate how many bytes an item adds to a request."""
        if isinstance(item, str):
            return len(item.encode()) + _FRAMING
        results = sum(self._size(self._result(item, call)) for call in item.calls)
        return item.size + results + vision.tokens(self._shown(item)) * _BYTES_PER_ATTACHMENT_TOKEN

    def messages(self, items: Sequence[Step | str]) -> list[ModelMessage]:
        messages: list[ModelMessage] = []
        summary = self._thread.summary
        parts: list[ModelRequestPart] = [UserPromptPart(summary)] if summary else []
        for item in items:
            if isinstance(item, str):
                parts.append(UserPromptPart(item))
                continue
            item.parsed = item.parsed or ModelMessagesTypeAdapter.validate_python([item.message])[0]
            messages += [ModelRequest(parts), item.parsed]
            parts = [
                ToolReturnPart(
                    made.tool_name,
                    content,
                    made.tool_call_id,
                    outcome="success" if call.ok else "failed",
                )
                for call, made, content in zip(
                    item.calls, item.parsed.tool_calls, self._contents(item), strict=True
                )
            ]
        return [*messages, ModelRequest(parts)]

    def _contents(self, step: Step) -> Iterator[str | list[str | BinaryContent]]:
        """Yield each result of a step, with its attachments or the reason that it lacks them."""
        room = len(self._shown(step))
        for call in step.calls:
            shown = call.attachments[:room]
            room -= len(shown)
            stored = [(each, self._history.attachments.load(each)) for each in shown]
            files = [vision.content(each, data) for each, data in stored if data]
            text = self._result(step, call)
            if call.refusal:
                text += "\n" + _REFUSED.format(call.refusal)
            elif call.is_detached or len(files) < len(shown):
                text += "\n" + _GONE
            elif len(shown) < len(call.attachments):
                text += "\n" + _NO_ROOM
            yield [text, *files] if files else text

    def _clipped(self, text: str) -> str:
        return _clip(text, self._item_limit, "too long to show")

    def _result(self, step: Step, call: Call) -> str:
        text = call.result or ""
        # Answers, skills and subagents' reports are never elided: they cannot be read again.
        is_kept = call.tool in ("ask_user_question", "skill", "task")
        if step.number <= self._thread.elided_through and not is_kept:
            return _clip(text, _KEPT_WHEN_ELIDED, "old output, elided")
        share = max(self._item_limit // len(step.calls), _KEPT_WHEN_ELIDED)
        return _clip(text, share, "too long to show; ask for less at a time")


def _clip(text: str, limit: int, why: str) -> str:
    data = text.encode()
    if len(data) <= limit:
        return text
    head, tail = (
        part.decode(errors="ignore") for part in (data[: limit // 2], data[-limit // 2 :])
    )
    return f"{head}\n[{len(data) - limit} bytes left out: {why}]\n{tail}"
