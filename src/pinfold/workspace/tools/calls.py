"""This module defines what a tool is, what it is given and how it fails."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from pinfold.model.errors import InvalidRequestError, NotFoundError, StorageFullError
from pinfold.workspace.interface import Workspace

_P = ParamSpec("_P")
_T = TypeVar("_T")


class ToolError(Exception):
    """A tool call failed in a way that the model can correct. Send the model `str(error)`."""


@dataclass(frozen=True)
class ToolCall:
    """A call gives a tool its workspace, and a `key` that keeps it from acting twice.

    The key is unique to this call, and the same when the call is repeated after a crash.
    `workspace.cancel(key)` kills the command of a `bash` or `web_fetch` call.
    """

    workspace: Workspace
    key: str | None = None


@dataclass(frozen=True)
class Tool:
    """A tool is a function that a model may call. A `read_only` one changes nothing, anywhere."""

    function: Callable[..., Awaitable[str]]
    read_only: bool

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        """The text that the model reads: the function's docstring, with its `Args:` section."""
        return inspect.getdoc(self.function) or ""

    @property
    def parameters(self) -> list[inspect.Parameter]:
        """The typed parameters that the model fills in: all but the `ToolCall`."""
        return list(inspect.signature(self.function).parameters.values())[1:]


def model_facing(function: Callable[_P, Awaitable[_T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """Turn the errors that come of the model's arguments into `ToolError`."""

    @functools.wraps(function)
    async def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return await function(*args, **kwargs)
        except (InvalidRequestError, NotFoundError, StorageFullError) as error:
            raise ToolError(error.message) from error
        except UnicodeEncodeError as error:
            raise ToolError("The text holds half of a surrogate pair. Remove it.") from error

    return call


def shorten(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]}... [line cut]"
