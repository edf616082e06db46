"""How many blank sessions of each kind are worth keeping."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

MAX_KINDS = 32


class Demand(Generic[K]):
    """For each kind, as many as were asked for in its busiest two seconds of late."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._by_second: dict[K, Counter[int]] = {}
        """The kind that was asked for last comes last."""

    def note(self, kind: K, at_s: float) -> None:
        seconds = self._by_second[kind] = self._by_second.pop(kind, Counter())
        seconds[int(at_s)] += 1
        if len(self._by_second) > MAX_KINDS:
            self.forget(next(iter(self._by_second)))

    def forget(self, kind: K) -> None:
        self._by_second.pop(kind, None)

    def peaks(self, now_s: float) -> dict[K, int]:
        """The latest kind first."""
        found = {}
        for kind, seconds in reversed([*self._by_second.items()]):
            for old in [second for second in seconds if second + 1 + self._memory_s < now_s]:
                del seconds[old]
            if seconds:
                found[kind] = max(count + seconds[second + 1] for second, count in seconds.items())
            else:
                self.forget(kind)
        return found


def share_out(wanted: Mapping[K, int], most: int) -> Counter[K]:
    """One to each in turn, so that a burst of one kind leaves the others theirs."""
    shares: Counter[K] = Counter()
    while most and (unmet := [kind for kind, count in wanted.items() if shares[kind] < count]):
        shares.update(unmet[:most])
        most -= len(unmet[:most])
    return shares
