"""A run's steps form a tree, since a rewind starts a new line and no number is used twice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from pinfold.agent.journal import Event
from pinfold.model.units import GIB
from pinfold.workspace.checkpoints import Checkpoint

MAX_CHECKPOINTS = 100
MAX_CHECKPOINT_BYTES = 20 * GIB


@dataclass
class Point:
    """A point is the start, the end of a main step, or the state that a rewind left."""

    number: int
    kind: Literal["start", "reply", "left"]
    time: float
    parent: int | None = None
    messages: list[str] = field(default_factory=list)
    """What the user sent between the parent and this."""
    text: str = ""
    calls: Sequence[tuple[str, Event]] = ()
    was_finished: bool = False
    """Whether the turn had finished, in the state that a rewind left."""
    checkpoint: Checkpoint | None = None
    position: int = 0
    """How many of the journal's events lead up to the checkpoint."""


def line_to(points: dict[int, Point], number: int | None) -> set[int]:
    """Return the numbers of a point and all its ancestors."""
    line = set()
    while number is not None:
        line.add(number)
        number = points[number].parent
    return line


def worth_keeping(
    points: Iterable[Point], existing: Sequence[Checkpoint], *, share: float = 1
) -> set[str]:
    """Choose the checkpoints that fit in a `share` of the limits. `existing` has the oldest first.

    They get sparser with age, and those in the middle of a turn go before those at its end. The
    latest always stays, and so does one that a rewind left, since the user was promised it.
    """
    worth: dict[str, int] = {}
    numbers: dict[str, int] = {}
    for point in points:
        if point.checkpoint:
            rank = 2 if point.kind == "left" else 0 if point.calls else 1
            worth[point.checkpoint.id] = max(rank, worth.get(point.checkpoint.id, 0))
            numbers[point.checkpoint.id] = point.number
    kept = [each for each in existing[:-1] if each.id in worth] + [*existing[-1:]]
    now = max(numbers.values(), default=0) + 1
    while len(kept) > MAX_CHECKPOINTS * share or (
        sum(each.size for each in kept) > MAX_CHECKPOINT_BYTES * share
    ):
        places = [-now, *(numbers.get(each.id, now) for each in kept)]
        gaps = [after - before for before, after in pairwise(places)]
        losses = [
            (worth[each.id], (gaps[index] + gaps[index + 1]) / (now - numbers[each.id]), index)
            for index, each in enumerate(kept[:-1])
            if worth[each.id] < 2
        ]
        if not losses:
            break
        del kept[min(losses)[2]]
    return {each.id for each in kept}
