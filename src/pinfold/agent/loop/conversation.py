"""Runs the agent's loop: ask the model, save its reply, run its tool calls, and repeat."""

import asyncio
import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import (
    ModelMessagesTypeAdapter,
    ModelResponse,
    ModelResponsePart,
    TextPart,
)

from pinfold.agent.history import MAIN, Call, History, Step
from pinfold.agent.llm.compaction import ContextWindow
from pinfold.agent.llm.models import (
    AttachmentsRefusedError,
    ContextFullError,
    Model,
    Prompt,
    token_counts,
)
from pinfold.agent.loop import toolbox
from pinfold.agent.loop.calls import CallRunner, Pause
from pinfold.agent.prompts import workspace_facts
from pinfold.agent.prompts.roles import MAIN_ROLE, SUBAGENTS, Role
from pinfold.agent.prompts.skills import Skill
from pinfold.agent.settings import Settings
from pinfold.agent.workspace_keeper import WorkspaceKeeper
from pinfold.workspace.tools import TOOLS, ToolError

_SUBAGENT_STEPS = 100
_AT_ONCE = 8
_SHRINKS = 3
_CUT_OFF = "[Notice] Your reply was cut off at its length limit. Go on, in smaller pieces."
_DELIVERED = (
    "When you finish, your changes are committed for you, with whatever else the user chose. "
    "Do not commit, push or change branch yourself."
)


class Conversation:
    """A conversation runs the main agent and its subagents for one turn.

    It calls `take_messages` between the main agent's steps, to let in what the user has sent.
    """

    def __init__(
        self,
        run_id: str,
        settings: Settings,
        history: History,
        keeper: WorkspaceKeeper,
        stack: AsyncExitStack,
        take_messages: Callable[[], None],
    ) -> None:
        self._settings, self._history, self._keeper = settings, history, keeper
        self._take_messages = take_messages
        self._calls = CallRunner(run_id, settings, history, keeper, self._delegate)
        self.model = Model(settings.model or "", settings, history, stack)
        subagent = settings.subagent_model
        self._subagent_model = Model(subagent, settings, history, stack) if subagent else self.model
        self._prompts_made_at: int | None = None
        self._prompts: dict[Role, Prompt] = {}
        self._skills: dict[str, Skill] = {}

    async def converse(self, agent: str = MAIN, role: Role = MAIN_ROLE) -> None:
        """Take steps in one agent's thread until its model has no more to do."""
        thread = self._history.threads[agent]
        await self._refresh_prompts()
        while True:
            await self._settle(thread.unanswered, role)
            await self._keeper.wake()
            await self._keeper.checkpoint()
            if agent == MAIN:
                self._take_messages()
            if thread.is_done:
                return
            await self._refresh_prompts()
            if agent == MAIN:
                self._expand_skill()
            elif thread.steps >= _SUBAGENT_STEPS:
                said = thread.last_step and thread.last_step.text
                raise ToolError(f"The subagent used up its {_SUBAGENT_STEPS} steps. {said}")
            self._check_budget()
            await self._step(agent, role)

    async def _refresh_prompts(self) -> None:
        """Build the prompts, once a turn and after a restart. More often would miss the cache."""
        if self._prompts_made_at == self._history.disruptions:
            return
        workspace, warn = self._keeper.workspace, self._keeper.warn
        facts = await self._keeper.with_retries(lambda: workspace_facts.gather(workspace, warn))
        self._prompts_made_at, self._skills = self._history.disruptions, facts.skills
        for role in (MAIN_ROLE, *SUBAGENTS.values()):
            parts = [role.instructions, _DELIVERED if self._settings.commit else "", facts.text]
            parts.append(facts.skill_list if "skill" in role.tools else "")
            tools = [toolbox.definition(name) for name in role.tools]
            self._prompts[role] = Prompt("\n\n".join(filter(None, parts)), tools)
        self._history.record(
            "workspace",
            name=workspace.state.name,
            directory=workspace.working_directory,
            branch=facts.branch,
            previews={str(port): url for port, url in workspace.preview_urls.items()},
            isolated=workspace.isolated,
        )

    def _expand_skill(self) -> None:
        """Load the skill NAME if the user's message starts with /NAME."""
        thread = self._history.main
        if thread.task.startswith("/") and not thread.is_expanded:
            name, *rest = thread.task[1:].split(maxsplit=1) or [""]
            if (skill := self._skills.get(name.lower())) and skill.for_user:
                text = self._calls.load_skill(skill, "".join(rest))
                self._history.record("_expansion", text=text)

    def _check_budget(self) -> None:
        spent, settings = self._history.turn_usage, self._settings
        if spent["steps"] >= settings.max_steps:
            raise Pause("exhausted", f"The turn has used its {settings.max_steps:,} steps.")
        tokens = spent["input_tokens"] + spent["output_tokens"]
        if settings.max_tokens and tokens >= settings.max_tokens:
            raise Pause("exhausted", f"The turn has used its {settings.max_tokens:,} tokens.")

    async def _step(self, agent: str, role: Role) -> None:
        thread, prompt = self._history.threads[agent], self._prompts[role]
        model = self.model if agent == MAIN else self._subagent_model
        shrinks_left = _SHRINKS
        while True:
            window = ContextWindow(self._history, agent, model, prompt)
            try:
                await window.make_room()
                seen, size = len(thread.items), window.request_size()
                reply = await model.ask(prompt, window.messages(thread.items), agent=agent)
                break
            except ContextFullError:
                if not shrinks_left or not any(isinstance(item, Step) for item in thread.items):
                    raise
                shrinks_left -= 1
                window.shrink()
            except AttachmentsRefusedError as error:
                window.withdraw_attachments(error.message)
        self._save(agent, reply, _seen=seen, _request_size=size)
        self._history.delete_unused_attachments()

    def _save(self, agent: str, reply: ModelResponse, **bookkeeping: Any) -> None:
        text = reply.text or ""
        # Providers refuse to be sent a blank text, or an empty message.
        parts = [part for part in reply.parts if not _is_empty_text(part)]
        if not (text.strip() or reply.tool_calls):
            parts.append(TextPart("(no answer)"))
        response = replace(reply, parts=parts)
        [message] = ModelMessagesTypeAdapter.dump_python([response], mode="json", exclude_none=True)
        was_cut = response.finish_reason == "length" and not response.tool_calls
        self._history.record(
            "response",
            agent=agent,
            text=text,
            usage=token_counts(reply),
            _message=message,
            _size=len(json.dumps(message["parts"], ensure_ascii=False).encode()),
            _calls=[(call.tool_name, call.args_as_dict()) for call in response.tool_calls],
            _follow_up=_CUT_OFF if was_cut else None,
            **bookkeeping,
        )

    async def _settle(self, calls: list[Call], role: Role) -> None:
        """Carry out the calls in order, or several at once if none of them can change anything."""
        width = _AT_ONCE if all(map(_only_reads, calls)) else 1
        for start in range(0, len(calls), width):
            batch = calls[start : start + width]
            work = (self._calls.settle(call, role, self._skills) for call in batch)
            for failure in await asyncio.gather(*work, return_exceptions=True):
                if failure:
                    raise failure

    async def _delegate(self, call: Call, arguments: dict[str, Any]) -> str:
        thread = self._history.threads[call.id]
        if not thread.task:
            text = f"{arguments['task']}\n\n{arguments['instructions']}"
            self._history.record("user", agent=call.id, text=text)
        await self.converse(call.id, SUBAGENTS[arguments["subagent_type"]])
        return (thread.last_step and thread.last_step.text) or "The subagent said nothing."


def _is_empty_text(part: ModelResponsePart) -> bool:
    """Tell whether a part is blank text with no provider details, such as Google's signatures."""
    return isinstance(part, TextPart) and not (part.content.strip() or part.provider_details)


def _only_reads(call: Call) -> bool:
    if call.tool == "task":
        return call.arguments.get("subagent_type") == "explorer"
    return call.tool in TOOLS and TOOLS[call.tool].read_only
