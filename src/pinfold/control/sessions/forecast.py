"""The forecast says which unbound sessions the warm pool should hold. `pool.py` boots them."""

import contextlib
import time
from collections import Counter, deque
from collections.abc import Mapping

from pinfold.control.catalog import Catalog
from pinfold.control.sessions.unbound import Recipe
from pinfold.control.settings import Settings
from pinfold.control.storage.images import find_image
from pinfold.host.storage import Storage
from pinfold.model.errors import NotFoundError
from pinfold.model.machine.execution import Resources
from pinfold.model.records import BaseImage

MAX_KINDS = 32

Kind = Recipe | None
"""A kind groups unbound sessions that are interchangeable. None is an empty container,
which has no files yet and so can take any image or snapshot."""


class Forecast:
    """Works out from recent creates and stops how many of each kind will be asked for."""

    def __init__(
        self, settings: Settings, usual_size: Resources, catalog: Catalog, volumes: Storage
    ) -> None:
        self._settings = settings.pool
        self._default_engine = settings.engine.of("").default
        self._usual_size = usual_size
        self._catalog = catalog
        self._volumes = volumes
        self._demand = Demand(self._settings.window / 1000)
        self._latest_sources: deque[str] = deque(maxlen=MAX_KINDS)
        """The volumes of the snapshots that new sandboxes have lately started from."""
        self._just_saved: dict[Kind, float] = {}
        """When each of the latest stops saved a snapshot that nothing has started from yet."""

    def kinds_that_fit(self, recipe: Recipe, *, has_drives: bool) -> list[Kind]:
        """List the kinds that can serve a boot, beginning with the one that is furthest along."""
        if recipe.pausable:
            return []
        if recipe.engine == "microvm":
            return [] if recipe.source or has_drives else [recipe]
        return [recipe if recipe.source else self._container_of(recipe.image), None]

    def note_start(self, kind: Kind, *, is_new: bool) -> Kind:
        """Note that a boot would like `kind`, and return the kind that its demand counts for.

        Most snapshots are started from only once, so they count for an empty container.
        """
        if not (kind and kind.source):
            return kind
        self._just_saved.pop(kind, None)
        if is_new and kind.source not in self._latest_sources:
            self._latest_sources.append(kind.source)
            return None
        # A copy that is not a clone is too dear to make on a guess.
        return kind if is_new and self._volumes.clones_share_data else None

    def note_demand(self, kind: Kind, asked_at: float) -> None:
        self._demand.note(kind, asked_at)

    def note_saved(self, recipe: Recipe) -> bool:
        """Note a snapshot that a stop has just saved, and say whether a copy of it is wanted."""
        if recipe.engine != "container" or not self._volumes.clones_share_data:
            return False
        self._just_saved[recipe] = time.monotonic()
        if len(self._just_saved) > self._settings.spare:
            del self._just_saved[next(iter(self._just_saved))]
        return True

    def is_just_saved(self, recipe: Recipe) -> bool:
        return recipe in self._just_saved

    def kinds(self) -> set[Kind]:
        return {*self._demand.peaks(time.monotonic()), *self._just_saved}

    def forget(self, kind: Kind) -> None:
        self._demand.forget(kind)
        self._just_saved.pop(kind, None)

    def wanted(self) -> Counter[Kind]:
        """Return how many of each kind to hold, within the pool's limits."""
        settings, now, read = self._settings, time.monotonic(), self._catalog.read
        for kind in self.kinds():
            if kind and kind.source and not read.snapshots.exists(volume=kind.source):
                self.forget(kind)
        peaks = self._demand.peaks(now)
        machines: dict[Kind, int] = {
            kind: peaks.pop(kind) for kind in [*peaks] if kind and kind.engine == "microvm"
        }
        if self._default_engine == "container":
            peaks.setdefault(None, 0)
            with contextlib.suppress(NotFoundError):
                default = find_image(read, "", None)
                peaks.setdefault(self._container_of(BaseImage(default.name, default.digest)), 0)
        containers = {kind: max(count, settings.spare) for kind, count in peaks.items()}
        for kind, saved_at in self._just_saved.items():
            if now < saved_at + settings.window / 1000:
                containers.setdefault(kind, 1)
        return share_out({**share_out(machines, settings.microvms), **containers}, settings.most)

    def _container_of(self, image: BaseImage) -> Recipe:
        """Return an image's kind. It fits any size, since binding changes a container's limits."""
        return Recipe("container", image, self._usual_size)


class Demand:
    """Estimates how many of each kind to keep: the most creates in any recent two seconds."""

    def __init__(self, memory_s: float) -> None:
        self._memory_s = memory_s
        self._by_second: dict[Kind, Counter[int]] = {}
        """Each kind's creates in each second. The kind that was asked for last comes last."""

    def note(self, kind: Kind, at_s: float) -> None:
        seconds = self._by_second[kind] = self._by_second.pop(kind, Counter())
        seconds[int(at_s)] += 1
        if len(self._by_second) > MAX_KINDS:
            self.forget(next(iter(self._by_second)))

    def forget(self, kind: Kind) -> None:
        self._by_second.pop(kind, None)

    def peaks(self, now_s: float) -> dict[Kind, int]:
        """Return the estimate for each kind, beginning with the one that was asked for last."""
        found = {}
        for kind, seconds in reversed([*self._by_second.items()]):
            for old in [second for second in seconds if second + 1 + self._memory_s < now_s]:
                del seconds[old]
            if seconds:
                found[kind] = max(count + seconds[second + 1] for second, count in seconds.items())
            else:
                self.forget(kind)
        return found


def share_out(wanted: Mapping[Kind, int], most: int) -> Counter[Kind]:
    """Share `most` places among the kinds in turn, so that one's burst leaves the others theirs."""
    shares: Counter[Kind] = Counter()
    while most and (unmet := [kind for kind, count in wanted.items() if shares[kind] < count]):
        # Take at once all the turns in which every one of them gets a place.
        turns = max(1, min(most // len(unmet), *(wanted[kind] - shares[kind] for kind in unmet)))
        served = unmet[:most]
        shares.update(dict.fromkeys(served, turns))
        most -= turns * len(served)
    return shares
