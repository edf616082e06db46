"""A thread as it is sent to the model.

Between compactions, each request starts with the whole of the one before: caches depend on it.
"""

from collections.abc import Sequence

from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelRequestPart,
    ToolReturnPart,
    UserPromptPart,
)

from pinfold.agent.runs.history import Call, Step, Thread

_KEPT_WHEN_ELIDED = 240
_FRAMING = 80
_ITEM_BYTES_PER_TOKEN = 0.6
"""At three bytes to a token, one message or one step's results fill a fifth of the window."""


class View:
    def __init__(self, thread: Thread, window: int) -> None:
        self._thread = thread
        self._item_limit = int(window * _ITEM_BYTES_PER_TOKEN)

    def size(self, item: Step | str) -> int:
        """In bytes, roughly."""
        if isinstance(item, str):
            return len(item.encode()) + _FRAMING
        return item.size + sum(self.size(self._result(item, call)) for call in item.calls)

    def total_size(self) -> int:
        return self.size(self._thread.summary) + sum(map(self.size, self._thread.items))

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
                    self._result(item, call),
                    made.tool_call_id,
                    outcome="success" if call.ok else "failed",
                )
                for call, made in zip(item.calls, item.parsed.tool_calls, strict=True)
            ]
        return [*messages, ModelRequest(parts)]

    def clipped(self, text: str) -> str:
        return _clip(text, self._item_limit, "too long to show")

    def _result(self, step: Step, call: Call) -> str:
        text = call.result or ""
        # What the user said and a skill's instructions cannot be had again by another look.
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
