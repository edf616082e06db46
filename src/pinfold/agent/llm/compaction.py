"""Keeping a thread inside the model's window: old output is elided, then old steps summarised.

Either breaks the provider's cache, so each happens seldom and frees much.
"""

import json

from pinfold.agent.llm.models import Model, Prompt
from pinfold.agent.llm.view import View
from pinfold.agent.runs.history import MAIN, History, Step

_FULL, _ROOMY, _RECENT = 0.75, 0.5, 0.15
_LEAST_TOKENS_PER_BYTE = 1 / 6  # Some servers count only what they had not cached.
_SUMMARISE = (
    "Your context is nearly full, and the conversation so far is about to be replaced by your "
    "summary of it. Write that summary now, and call no tool. Cover what the user wants, with "
    "every constraint; what is done; what you learnt; the files, commands and running processes "
    "that matter; and what is left."
)


class Context:
    """One thread's use of its model's window."""

    def __init__(self, history: History, agent: str, model: Model, prompt: Prompt) -> None:
        self._history, self._agent, self._model, self._prompt = history, agent, model, prompt
        self._thread = history.threads[agent]
        self._window = min(model.window, self._thread.window or model.window)
        self.view = View(self._thread, self._window)

    def request_size(self) -> int:
        return self._prompt.size + self.view.total_size()

    async def make_room(self) -> None:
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
        """The provider refused the request as too long, so the window is less than was thought."""
        tokens = min(self._share(self.request_size()), 1) * self._window * _FULL
        self._history.record("_window", agent=self._agent, tokens=int(tokens))

    def _share(self, size: int) -> float:
        return size * max(self._thread.tokens_per_byte, _LEAST_TOKENS_PER_BYTE) / self._window

    def _old_items(self) -> list[Step | str]:
        """All but the last step and those just before it."""
        items, size = self._thread.items, 0
        steps = [position for position, item in enumerate(items) if isinstance(item, Step)]
        for position in reversed(range(len(items))):
            size += self.view.size(items[position])
            if steps and position < steps[-1] and self._share(size) > _RECENT:
                return items[: position + 1]
        return []

    async def _summarise(self, old: list[Step | str]) -> None:
        messages = self.view.messages([*old, _SUMMARISE])
        reply = await self._model.ask(self._prompt, messages)
        parts = [f"[Summary of the conversation so far]\n{self.view.clipped(reply.text)}"]
        if self._thread.task not in self._thread.items[len(old) :]:
            parts.append(f"[The latest request]\n{self.view.clipped(self._thread.task)}")
        if self._agent == MAIN and self._history.todos:
            parts.append(f"[The to-do list]\n{json.dumps(self._history.todos)}")
        self._history.record(
            "compaction",
            agent=self._agent,
            kind="summarised",
            text="\n\n".join(parts),
            usage=reply.usage,
            _items=len(old),
        )
