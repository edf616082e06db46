"""Approves and runs tool calls, resuming any that an earlier process left unfinished."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.agent.history import Call, History
from pinfold.agent.journal import Event
from pinfold.agent.loop import toolbox
from pinfold.agent.prompts import skills
from pinfold.agent.prompts.roles import Role
from pinfold.agent.prompts.skills import Skill
from pinfold.agent.settings import Settings
from pinfold.agent.workspace_keeper import TRANSIENT_ERRORS, WorkspaceKeeper
from pinfold.model.errors import AuthenticationError, NotFoundError, PinfoldError
from pinfold.workspace import Workspace, WorkspaceLostError
from pinfold.workspace.tools import TOOLS, EditPlan, ToolCall, ToolError, attachments_of, plan_edit

_REPLACED = (
    "Interrupted: the workspace was lost during this call. It was not run again, and may have "
    "done part of its work, so check before you repeat it."
)
_CANCEL_SECONDS = 0.2
_CANCEL_TRIES = 15
_MAX_PREVIEWED_FILE = 2**19
_MAX_DIFF = 20_000


class Pause(Exception):  # noqa: N818
    """Raising this ends the turn with `status`. The run can be resumed later."""

    def __init__(self, status: str, reason: str | None = None) -> None:
        self.status, self.reason = status, reason


def key_of(run_id: str, history: History, call: Call) -> str:
    """Return a call's key in the workspace. The provider's own id will not do: it may repeat."""
    # A rewind can bring back a call that waited, whose key has been used since.
    return f"{run_id}/{call.id}" + (f"@{history.rewinds}" if history.rewinds else "")


@dataclass(eq=False)
class CallRunner:
    """The runner approves and runs tool calls. `delegate` runs the subagent of a `task` call."""

    run_id: str
    settings: Settings
    history: History
    keeper: WorkspaceKeeper
    delegate: Callable[[Call, dict[str, Any]], Awaitable[str]]

    async def settle(self, call: Call, role: Role, offered: Mapping[str, Skill]) -> None:
        """Run a call and record its result, or raise `Pause`. `offered` has the skills by name."""
        try:
            text, ok = await self._carry_out(call, role, offered), True
        except ToolError as error:
            text, ok = str(error), False
        self._announce(call)
        saved = [self.history.attachments.save(each) for each in attachments_of(text)]
        text = text.encode(errors="replace").decode()
        more = {"attachments": saved} if saved else {}
        self._record("tool_result", call, ok=ok, text=text, **more)

    def load_skill(self, skill: Skill, arguments: str) -> str:
        if skill.allowed_tools is not None:
            self.history.record("_skill", name=skill.name, tools=skill.allowed_tools)
        return skill.instructions(arguments)

    async def _carry_out(self, call: Call, role: Role, offered: Mapping[str, Skill]) -> str:
        if call.tool not in role.tools:
            raise ToolError(f"You have no tool {call.tool!r}. You have: {', '.join(role.tools)}.")
        arguments = toolbox.validated(call.tool, call.arguments)
        if not call.announced:
            self._announce(call, await _preview(self.keeper.workspace, call.tool, arguments))
        self._authorise(call, arguments)
        match call.tool:
            case "todo_write":
                if arguments["todos"] != self.history.todos:
                    self.history.record("todos", todos=arguments["todos"])
                return "The list is updated."
            case "ask_user_question":
                return self._ask(call, arguments["questions"])
            case "skill":
                skill = offered.get(arguments["skill"].lower().removeprefix("/"))
                if not skill or not skill.for_model:
                    raise ToolError("You have no such skill. Your prompt lists those you have.")
                return self.load_skill(skill, arguments["args"])
            case "task":
                return await self.delegate(call, arguments)
        return await self._in_workspace(call, arguments)

    def _authorise(self, call: Call, arguments: dict[str, Any]) -> None:
        directory = self.keeper.workspace.working_directory
        for skill in self.history.main.skills:
            if not skills.allows(skill["tools"], call.tool, arguments, directory):
                raise ToolError(f"Denied. The skill {skill['name']} allows only: {skill['tools']}")
        action, reason = self.settings.approvals._judge(call.tool, arguments, directory)
        if action == "deny":
            raise ToolError(f"Denied by the user's policy. {reason}")
        if action == "ask" and not self.settings.unattended:
            answer = self._await_answer("approval", call, arguments=arguments, reason=reason)
            if not answer["approved"]:
                raise ToolError(f"The user declined this call. {answer['text'] or ''}".strip())

    def _ask(self, call: Call, questions: list[Event]) -> str:
        if self.settings.unattended:
            return "Nobody is there to answer. Decide, and say what you assumed."
        answer = self._await_answer("question", call, questions=questions)
        if not answer["approved"]:
            return f"The user declined to answer. {answer['text'] or ''}".strip()
        pairs = zip(questions, answer["answers"], strict=True)
        return "\n".join(f"{asked['question']}\nThe user: {said}" for asked, said in pairs)

    def _await_answer(self, kind: str, call: Call, **fields: Any) -> Event:
        if call.answer:
            return call.answer
        if not call.prompt:
            self._record(kind, call, **fields)
        raise Pause("waiting")

    async def _in_workspace(self, call: Call, arguments: dict[str, Any]) -> str:
        tool, workspace = TOOLS[call.tool], self.keeper.workspace

        async def attempt() -> str:
            if not tool.read_only:
                await workspace.exists(".")  # This notices a lost workspace, and counts it.
                if call.started_in is None:
                    self._record("_start", call)
                elif call.started_in != self.history.replacements:
                    raise ToolError(_REPLACED)  # The new workspace does not know the key.
                self.keeper.has_changed = True
            key = key_of(self.run_id, self.history, call)
            return await tool.function(ToolCall(workspace, key), **arguments)

        work = asyncio.create_task(self.keeper.with_retries(attempt))
        try:
            return await asyncio.shield(work)
        except (*TRANSIENT_ERRORS, AuthenticationError, WorkspaceLostError):
            raise
        except PinfoldError as error:
            raise ToolError(error.message) from error
        finally:
            if not work.done():
                await self._abandon(call, work)

    async def _abandon(self, call: Call, work: "asyncio.Task[str]") -> None:
        """Cancel `work`. If the user cancelled, first kill the call's command.

        The kill is retried, since the command may not have started yet.
        """
        try:
            for _ in range(_CANCEL_TRIES if self.history.cancelling else 0):
                if call.started_in is None or work.done():
                    break
                await self.keeper.workspace.cancel(key_of(self.run_id, self.history, call))
                await asyncio.wait([work], timeout=_CANCEL_SECONDS)
        finally:
            work.cancel()
            await asyncio.gather(work, return_exceptions=True)

    def _announce(self, call: Call, diff: str | None = None) -> None:
        if not call.announced:
            self._record("tool_call", call, arguments=call.arguments, diff=diff, durable=False)

    def _record(self, kind: str, call: Call, **fields: Any) -> None:
        self.history.record(kind, agent=call.agent, call=call.id, tool=call.tool, **fields)


async def _preview(workspace: Workspace, tool: str, arguments: Mapping[str, Any]) -> str | None:
    """Return the diff that an `edit` or a `write` would make, for whoever watches or approves."""
    if tool not in ("edit", "write"):
        return None
    try:
        if tool == "edit":
            plan = await plan_edit(workspace, **arguments)
        else:
            path, after = arguments["file_path"], arguments["content"].encode()
            plan = EditPlan(path, await _content(workspace, path), after, 1)
    except (ToolError, PinfoldError):
        return None  # The call itself will say why.
    if max(len(plan.before), len(plan.after)) > _MAX_PREVIEWED_FILE:
        return None
    diff = plan.diff()
    return diff if len(diff) <= _MAX_DIFF else f"{diff[:_MAX_DIFF]}\n[cut]"


async def _content(workspace: Workspace, path: str) -> bytes:
    try:
        return await workspace.read_file(path, max_size=_MAX_PREVIEWED_FILE)
    except NotFoundError:
        return b""
