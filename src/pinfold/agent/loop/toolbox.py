"""The tools' schemas are built here for the model, and its arguments are checked against them.

Four tools are only declared here, and `calls` carries them out. Their docstrings are prompts.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_ai import Tool
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python

from pinfold.workspace.tools import TOOLS, ToolError


class _Argument(BaseModel):
    """This is part of a tool's arguments. Its docstring is left out of what the model sees."""

    model_config = ConfigDict(json_schema_extra=lambda schema: schema.pop("description", None))


class Todo(_Argument):
    """A to-do is one item on the list that the model keeps for the user."""

    id: str
    content: str
    status: Literal["pending", "in_progress", "completed"]


class Option(_Argument):
    """An option is one answer that the user may pick."""

    label: str
    description: str = ""


class Question(_Argument):
    """A question is put to the user by the model, with options to pick from."""

    question: str
    header: Annotated[str, Field(max_length=12, description="A label of up to 12 characters.")]
    options: Annotated[list[Option], Field(min_length=2, max_length=4)]
    multi_select: bool = False


def todo_write(todos: Annotated[list[Todo], Field(max_length=100)]) -> None:
    """Replace the to-do list, which the user sees. Keep one item in progress at a time.

    Args:
        todos: The whole list.
    """


def ask_user_question(
    questions: Annotated[list[Question], Field(min_length=1, max_length=4)],
) -> None:
    """Ask the user and wait. They may pick options, answer in their own words, or decline.

    Args:
        questions: One to four, each with two to four options.
    """


def task(
    subagent_type: Literal["explorer", "executor", "design"], task: str, instructions: str
) -> None:
    """Give a job to a subagent in the same workspace, and get its last message.

    It sees nothing of this conversation and has 100 steps. Explorers in one reply run at once.

    Args:
        subagent_type: explorer only reads and searches. executor also edits and runs commands.
            design is an executor for user interfaces.
        task: A short title, for the user.
        instructions: The goal, all that it needs to know, and what to report.
    """


def skill(skill: str, args: str = "") -> None:
    """Load the instructions of a skill that your prompt lists, and follow them.

    Args:
        skill: Its name.
        args: What to apply it to.
    """


_OWN: dict[str, Callable[..., None]] = {
    function.__name__: function for function in (todo_write, ask_user_question, task, skill)
}


@cache
def _tool(name: str) -> Tool[Any]:
    return Tool(_OWN.get(name) or _without_call(name), takes_ctx=False, strict=False)


def _without_call(name: str) -> Callable[..., None]:
    """Declare a workspace tool without its first parameter, which the model does not fill in."""
    tool = TOOLS[name]

    def declaration() -> None: ...

    declaration.__name__, declaration.__doc__ = name, tool.description
    declaration.__signature__ = inspect.Signature(tool.parameters)  # type: ignore[attr-defined]
    declaration.__annotations__ = {each.name: each.annotation for each in tool.parameters}
    return declaration


def definition(name: str) -> ToolDefinition:
    return _tool(name).tool_def


def validated(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Check a call's arguments, and return them with their defaults, as plain data."""
    if "INVALID_JSON" in arguments:
        raise ToolError("The arguments are not a JSON object. If they were cut off, send less.")
    try:
        values = _tool(name).function_schema.validator.validate_python(arguments)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10]]
        raise ToolError("The arguments are wrong. " + "; ".join(problems)) from None
    return dict(to_jsonable_python(values))
