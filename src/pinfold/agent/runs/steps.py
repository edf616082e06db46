"""These records show a run's steps, and the outcome of a rewind, to the user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal

from pinfold.agent.timeline import line_to

if TYPE_CHECKING:
    from pinfold.agent.history import History

_SAVED: dict[bool, Literal["files", "processes"]] = {False: "files", True: "processes"}


@dataclass(frozen=True, kw_only=True)
class Step:
    """A step is a place to which a run can go back: a reply of the model, with all its calls done.

    Step 0 is the `start`, with only the task given. A rewind saves the state that it has `left` as
    a step too. No number is used twice.
    """

    number: int
    kind: Literal["start", "reply", "left"]
    parent: int | None
    """The number of the step that came before it in its conversation."""
    time: datetime
    messages: Sequence[str]
    """What the user sent just before it."""
    text: str
    calls: Sequence[Mapping[str, Any]]
    """The `tool` and the `arguments` of each call."""
    saved: Literal["files", "processes"] | None
    """What its checkpoint holds: files, or processes too. With None, it cannot be gone back to."""
    is_current: bool
    """Whether it is part of the conversation as that now stands."""


@dataclass(frozen=True, kw_only=True)
class Rewind:
    """This is the outcome of a rewind."""

    step: int
    left: int | None
    """The step that holds the state before the rewind. Rewind to it to undo this."""
    processes: bool
    """Whether the step's processes are running again."""
    warnings: Sequence[str]
    """What could not be taken back."""


def steps_of(history: "History") -> list[Step]:
    current = line_to(history.points, history.head)
    return [
        Step(
            number=each.number,
            kind=each.kind,
            parent=each.parent,
            time=datetime.fromtimestamp(each.time, UTC),
            messages=each.messages,
            text=each.text,
            calls=[{"tool": tool, "arguments": arguments} for tool, arguments in each.calls],
            saved=_SAVED[each.checkpoint.has_processes] if each.checkpoint else None,
            is_current=each.number in current,
        )
        for each in history.points.values()
    ]
