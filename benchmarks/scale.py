"""An idle sandbox's memory, and a crowded server beside an empty one.

The crowded one has 500 idle sandboxes. Each of its 100,000 ended sessions has a stopped sandbox, a
command and a snapshot of its own, which is the most that they can weigh on the catalog.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.copies import control_server, multiplied
from benchmarks.footprint import Footprint
from benchmarks.installation import SANDBOXES, Installation, installation
from benchmarks.rows import AnyRow, Row
from benchmarks.timing import Stopwatch, Trial, compare, progress

IDLE = 500
ENDED = 100_000
_PAGE = 20
_TIMEOUT_MS = 4 * 3_600_000
_LISTS = {
    "list of sandboxes": SANDBOXES,
    "list of sessions": f"{SANDBOXES}/sessions",
    "list by name prefix": f"{SANDBOXES}?namePrefix=page-",
}


class _Subject:
    def __init__(self, pinfold: Installation) -> None:
        self.pinfold = pinfold
        self._own = pinfold.create(timeout=_TIMEOUT_MS)

    def add_idle(self, count: int, prefix: str) -> None:
        for number in range(count):
            created = self.pinfold.create(
                name=f"{prefix}-{number}", timeout=_TIMEOUT_MS, tags={"kind": prefix}
            )
            self.pinfold.run(created, "true")

    def execute(self, stopwatch: Stopwatch) -> None:
        with stopwatch():
            self.pinfold.run(self._own, "true")

    def create(self, stopwatch: Stopwatch) -> None:
        with stopwatch():
            created = self.pinfold.create()
            self.pinfold.run(created, "true")
        self.pinfold.delete(created)

    def get(self, stopwatch: Stopwatch, path: str) -> None:
        with stopwatch():
            page = self.pinfold.call("GET", path)
        assert page["pagination"]["count"] == _PAGE

    def restart(self, stopwatch: Stopwatch) -> None:
        control_server(self.pinfold.home, "stop")
        with stopwatch():
            control_server(self.pinfold.home, "start")
        self.pinfold = Installation(self.pinfold.home)
        self.pinfold.run(self._own, "true")


def measure(
    pinfold: Installation, rounds: int, *, idle: int = IDLE, ended: int = ENDED
) -> Iterator[AnyRow]:
    crowded = _Subject(_with_history(pinfold, ended))
    with installation() as other:
        empty = _Subject(other)
        # The two servers share a kernel, so their ratio hides what 500 sandboxes cost that.
        alone = [
            *compare("exec, alone", {"": empty.execute}, peer="", rounds=rounds),
            *compare("create, alone", {"": empty.create}, peer="", rounds=rounds),
        ]
        progress(f"  {idle} idle sandboxes")
        crowded.add_idle(_PAGE, "page")
        before = Footprint.take(crowded.pinfold)
        crowded.add_idle(idle - _PAGE, "idle")
        after = Footprint.take(crowded.pinfold)
        yield from after.since(before, "an idle sandbox", sandboxes=idle - _PAGE, target=3)

        def both(
            work: str, trial: Callable[..., None], *, rounds: int = rounds, target: bool = True
        ) -> list[Row]:
            trials: dict[str, Trial] = {
                "crowded": partial(trial, crowded),
                "empty": partial(trial, empty),
            }
            targets = {"crowded": 1.3} if target else None
            return compare(f"{work} at scale", trials, peer="empty", rounds=rounds, targets=targets)

        yield from _beside(both("exec", _Subject.execute), alone[0])
        yield from _beside(both("create", _Subject.create), alone[1])
        empty.add_idle(_PAGE, "page")  # So that both have a page to send.
        for work, path in _LISTS.items():
            yield from both(work, partial(_Subject.get, path=path))
        by_tag = partial(_Subject.get, path=f"{SANDBOXES}?tags=kind:page")
        yield from both("list by tag", by_tag, rounds=max(rounds // 5, 1))
        yield from both("restart", _Subject.restart, rounds=max(rounds // 30, 1), target=False)


def _beside(rows: list[Row], alone: Row) -> list[Row]:
    empty = rows[-1]
    name, ratio = "empty, before there was a crowd", alone.median_ms / empty.median_ms
    earlier = dataclasses.replace(alone, work=empty.work, contender=name, ratio=ratio)
    return [*rows, dataclasses.replace(earlier, peer=empty.peer)]


def _with_history(pinfold: Installation, count: int) -> Installation:
    progress(f"  {count:,} ended sessions")
    created = pinfold.create(tags={"kind": "ended"})
    pinfold.run(created, "true")
    snapshot = pinfold.on_session(created, "stop")["snapshot"]
    pinfold.call("DELETE", f"{SANDBOXES}/snapshots/{snapshot['id']}")
    return multiplied(pinfold, count)
