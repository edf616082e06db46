"""The warm pool boots sessions before anyone asks. A taken session is never reused."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Mapping, Sequence

from pinfold.control.capacity.admission import Admission
from pinfold.control.catalog import Catalog
from pinfold.control.concurrency import Background
from pinfold.control.network.egress import Egress
from pinfold.control.sessions.unbound import Recipe, UnboundSession
from pinfold.control.settings import Settings
from pinfold.control.storage.images import find_image
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.machine.execution import Resources
from pinfold.model.records import BaseImage, Snapshot

log = logging.getLogger(__name__)

MAX_KINDS = 32
_REVIEW_S = 5
_LULL_S = 0.04
"""Refilling waits this long after a create, so as not to slow the sandbox's first command."""
_LONGEST_WAIT_FOR_LULL_S = 1
_SLOW_CREATE_S = 1
"""A create that takes longer is waiting for something else, such as its source."""
_REST_AFTER_FAILURE_S = 30
_DISCARDS_AT_ONCE = 16


Kind = Recipe | None
"""A kind groups unbound sessions that are interchangeable. None is an empty container,
which has no files yet and so can take any image or snapshot."""


class Pool:
    """Keeps as many unbound sessions ready as recent creates have asked for."""

    def __init__(
        self,
        settings: Settings,
        usual_size: Resources,
        catalog: Catalog,
        host: Host,
        reclaimer: Reclaimer,
        admission: Admission,
        egress: Egress,
        background: Background,
    ) -> None:
        self.usual_size = usual_size
        """The resources of a sandbox that asks for none."""
        self._settings = settings.pool
        self._default_engine = settings.engine.of("").default
        self._catalog = catalog
        self._host = host
        self._admission = admission
        self._reclaimer = reclaimer
        self._new_session = functools.partial(UnboundSession, host, reclaimer, egress)
        self._tasks = background.group()
        self._planning = asyncio.Lock()
        """The lock held from reading the default image until a boot on it is in `_booting`."""
        self._ready: defaultdict[Kind, deque[UnboundSession]] = defaultdict(deque)
        self._booting: dict[asyncio.Task[None], Kind] = {}
        self._leaving = background.group()
        self._discards = asyncio.Semaphore(_DISCARDS_AT_ONCE)
        self._demand = Demand(self._settings.window / 1000)
        self._latest_sources: deque[str] = deque(maxlen=MAX_KINDS)
        self._just_saved: dict[Kind, float] = {}
        self._changed = asyncio.Event()
        self._serving = 0
        self._asked_at = self._served_at = self._resting_until = 0.0

    @contextlib.asynccontextmanager
    async def take(
        self, recipe: Recipe, *, is_new: bool = True, has_drives: bool = False
    ) -> AsyncIterator[UnboundSession]:
        """Yield the unbound session that is furthest along. Refilling waits for the block."""
        kinds: Sequence[Kind]
        noted: Sequence[Kind]
        if recipe.engine == "microvm":
            kinds = noted = [] if recipe.source or has_drives else [recipe]
        elif recipe.source is None:
            # A container of any size will do, since its limits are changed when it is bound.
            kinds = noted = [self._container_of(recipe.image), None]
        else:
            self._just_saved.pop(recipe, None)
            kinds = [recipe, None]
            noted = kinds if is_new and self._is_popular(recipe.source) else [None]
        asked_at = self._asked_at = time.monotonic()
        self._serving += 1
        try:
            ready = next(filter(None, map(self._take, kinds)), None)
            yield ready or self._new_session()
            # Count demand only after a success, so that the pool keeps no kind that cannot boot.
            if noted:
                self._demand.note(noted[0], asked_at)
        finally:
            self._serving -= 1
            self._served_at = time.monotonic()
            self._changed.set()

    def expect(self, recipe: Recipe) -> None:
        """Keep a session ready for a snapshot that a stop has just saved, if it stays the latest.

        Of all snapshots, those are the likeliest to be resumed or forked next.
        """
        if recipe.engine == "container" and self._host.volumes.clones_share_data:
            self._just_saved[recipe] = time.monotonic()
            if len(self._just_saved) > self._settings.spare:
                del self._just_saved[next(iter(self._just_saved))]
            self._changed.set()

    def start(self, shortage: asyncio.Event) -> None:
        """Begin to keep the pool filled, and to empty it whenever `shortage` is set."""
        if self._settings.most:
            self._tasks.start(self._keep())
            self._tasks.start(self._give_way(shortage))

    async def close(self) -> None:
        await self._tasks.close()
        self._shrink_to(Counter())
        await self._leaving.wait()

    async def give_up_image(self, digest: str) -> None:
        """Destroy the pool's sessions that use an image, so that the image can be deleted."""
        async with self._planning:
            known = {*self._demand.peaks(time.monotonic()), *self._just_saved, *self._ready}
            known.update(self._booting.values())
            kinds = {kind for kind in known if kind and kind.image.digest == digest}
            for kind in kinds:
                self._forget(kind)
            boots = [task for task, kind in self._booting.items() if kind in kinds]
            for task in boots:
                task.cancel()
            await asyncio.gather(*boots, return_exceptions=True)
            for kind in kinds:
                for unbound in self._ready.pop(kind, ()):
                    self._discard(unbound)
        # Sessions that were booting or already being destroyed use the image too.
        await self._leaving.wait()

    async def _give_way(self, shortage: asyncio.Event) -> None:
        while await shortage.wait():
            shortage.clear()
            self._shrink_to(Counter())

    def _is_popular(self, source: str) -> bool:
        """Note a new sandbox's snapshot, and say whether others are likely to start from it too.

        Most snapshots are started from only once, and a copy that is not a clone is too dear.
        """
        was_used = source in self._latest_sources
        if not was_used:
            self._latest_sources.append(source)
        return was_used and self._host.volumes.clones_share_data

    def _take(self, kind: Kind) -> UnboundSession | None:
        while self._ready.get(kind):
            unbound = self._ready[kind].popleft()
            if not unbound.has_died:
                return unbound
            self._discard(unbound)
        return None

    async def _keep(self) -> None:
        while True:
            try:
                await self._lull()
                self._changed.clear()
                async with self._planning:
                    self._shrink_to(wanted := self._wanted())
                    has_begun_boot = self._boot_one_of(wanted)
                if has_begun_boot:
                    await asyncio.sleep(0)
                    continue
            except OSError as error:
                self._changed.clear()
                log.warning("the pool could not be refilled: %s", error)
            # Before Python 3.12, `wait_for` loses a cancellation that comes with the event.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_REVIEW_S):
                    await self._changed.wait()

    def _boot_one_of(self, wanted: Counter[Kind]) -> bool:
        if len(self._booting) >= max(1, len(os.sched_getaffinity(0)) // 2):
            return False
        held = Counter(self._booting.values())
        held.update({kind: len(sessions) for kind, sessions in self._ready.items()})
        for kind in sorted(wanted - held, key=held.__getitem__):
            if self._has_room_for(kind):
                task = self._tasks.start(self._add(kind))
                self._booting[task] = kind
                task.add_done_callback(self._booted)
                return True
        return False

    async def _lull(self) -> None:
        """Wait for a quiet moment, but not for ever, since a busy machine needs a pool too."""
        give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_LULL_S
        while (now := time.monotonic()) < give_up_at:
            creating = self._serving and now < self._asked_at + _SLOW_CREATE_S
            busy = creating or now < self._served_at + _LULL_S
            if not busy and self._host.has_idle_cpu():
                return
            await asyncio.sleep(_LULL_S / 2)

    def _has_room_for(self, kind: Kind) -> bool:
        kinds = (kind, *self._booting.values())
        return (
            time.monotonic() >= self._resting_until
            and self._host.volumes.room().level == "ok"
            and self._admission.has_spare_room(k.engine if k else "container" for k in kinds)
        )

    def _wanted(self) -> Counter[Kind]:
        settings, now = self._settings, time.monotonic()
        for kind in {*self._demand.peaks(now), *self._just_saved}:
            if kind and kind.source and not self._snapshot(kind):
                self._forget(kind)
        peaks = self._demand.peaks(now)
        machines: dict[Kind, int] = {
            kind: peaks.pop(kind) for kind in [*peaks] if kind and kind.engine == "microvm"
        }
        if self._default_engine == "container":
            peaks.setdefault(None, 0)
            with contextlib.suppress(NotFoundError):
                default = find_image(self._catalog.read, "", None)
                peaks.setdefault(self._container_of(BaseImage(default.name, default.digest)), 0)
        containers = {kind: max(count, settings.spare) for kind, count in peaks.items()}
        for kind, saved_at in self._just_saved.items():
            if now < saved_at + settings.window / 1000:
                containers.setdefault(kind, 1)
        return share_out({**share_out(machines, settings.microvms), **containers}, settings.most)

    def _forget(self, kind: Kind) -> None:
        self._demand.forget(kind)
        self._just_saved.pop(kind, None)

    def _container_of(self, image: BaseImage) -> Recipe:
        return Recipe("container", image, self.usual_size)

    def _snapshot(self, recipe: Recipe) -> Snapshot | None:
        """Return the snapshot that a recipe starts from, unless it has none or that is deleted."""
        return self._catalog.read.snapshots.first(volume=recipe.source) if recipe.source else None

    async def _boot(self, unbound: UnboundSession, recipe: Recipe) -> None:
        async with self._reclaimer.find_and_pin(lambda: self._snapshot(recipe)) as snapshot:
            if recipe.source and not snapshot:
                raise NotFoundError("Its snapshot has been deleted.")
            await unbound.boot(recipe)
        # A resume would have to put its own CA back.
        if recipe not in self._just_saved:
            await unbound.write_etc_files(recipe.image)

    async def _add(self, kind: Kind) -> None:
        unbound = self._new_session()
        try:
            await (self._boot(unbound, kind) if kind else unbound.start_container(self.usual_size))
        except BaseException as error:
            self._discard(unbound)
            self._forget(kind)
            if kind and kind.source and isinstance(error, OSError | PinfoldError):
                # One snapshot, which may be deleted or full, says nothing about the machine.
                log.info("a snapshot could not be booted for the pool: %s", error)
                return
            if isinstance(error, Exception):
                self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_S
            if not isinstance(error, OSError | PinfoldError):
                raise
            log.warning("an unbound session could not be booted for the pool: %s", error)
        else:
            self._ready[kind].append(unbound)

    def _booted(self, task: asyncio.Task[None]) -> None:
        del self._booting[task]
        self._changed.set()

    def _shrink_to(self, wanted: Counter[Kind]) -> None:
        for kind, sessions in [*self._ready.items()]:
            for unbound in [each for each in sessions if each.has_died]:
                sessions.remove(unbound)
                self._discard(unbound)
            while len(sessions) > wanted[kind]:
                self._discard(sessions.popleft())
            if not sessions:
                del self._ready[kind]

    def _discard(self, unbound: UnboundSession) -> None:
        """Destroy an unused session in the background.

        This bypasses the reclaimer's backlog, so that a shrinking pool cannot delay users' deletes.
        """

        async def in_turn() -> None:
            async with self._discards:
                await unbound.discard()

        self._leaving.start(in_turn())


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
