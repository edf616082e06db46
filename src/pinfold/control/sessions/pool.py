"""The warm pool boots sessions before anyone asks. A taken session is never reused.

`forecast.py` says which to hold. This module decides when there is time and room to boot them.
"""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator

from pinfold.control.capacity.admission import Admission
from pinfold.control.catalog import Catalog
from pinfold.control.concurrency import Background
from pinfold.control.network.egress import Egress
from pinfold.control.sessions.forecast import Forecast, Kind
from pinfold.control.sessions.unbound import Recipe, UnboundSession
from pinfold.control.settings import Settings
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.machine.execution import Resources

log = logging.getLogger(__name__)

_REVIEW_S = 5
_LULL_S = 0.04
"""Refilling waits this long after a create, so as not to slow the sandbox's first command."""
_LONGEST_WAIT_FOR_LULL_S = 1
_SLOW_CREATE_S = 1
"""A create that takes longer is waiting for something else, such as its source."""
_REST_AFTER_FAILURE_S = 30
_DISCARDS_AT_ONCE = 16


class Pool:
    """Keeps as many unbound sessions ready as the forecast asks for."""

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
        self._is_enabled = bool(settings.pool.most)
        self._forecast = Forecast(settings, usual_size, catalog, host.volumes)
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
        self._changed = asyncio.Event()
        self._serving = 0
        self._asked_at = self._served_at = self._resting_until = 0.0

    @contextlib.asynccontextmanager
    async def take(
        self, recipe: Recipe, *, is_new: bool = True, has_drives: bool = False
    ) -> AsyncIterator[UnboundSession]:
        """Yield the unbound session that is furthest along. Refilling waits for the block."""
        kinds = self._forecast.kinds_that_fit(recipe, has_drives=has_drives)
        demanded = self._forecast.note_start(kinds[0], is_new=is_new) if kinds else None
        asked_at = self._asked_at = time.monotonic()
        self._serving += 1
        try:
            ready = next(filter(None, map(self._take, kinds)), None)
            yield ready or self._new_session()
            # Count demand only after a success, so that the pool keeps no kind that cannot boot.
            if kinds:
                self._forecast.note_demand(demanded, asked_at)
        finally:
            self._serving -= 1
            self._served_at = time.monotonic()
            self._changed.set()

    def expect(self, recipe: Recipe) -> None:
        """Keep a session ready for a snapshot that a stop has just saved, if it stays the latest.

        Of all snapshots, those are the likeliest to be resumed or forked next.
        """
        if self._forecast.note_saved(recipe):
            self._changed.set()

    def start(self, shortage: asyncio.Event) -> None:
        """Begin to keep the pool filled, and to empty it whenever `shortage` is set."""
        if self._is_enabled:
            self._tasks.start(self._keep())
            self._tasks.start(self._give_way(shortage))

    async def close(self) -> None:
        await self._tasks.close()
        self._shrink_to(Counter())
        await self._leaving.wait()

    async def give_up_image(self, digest: str) -> None:
        """Destroy the pool's sessions that use an image, so that the image can be deleted."""
        async with self._planning:
            known = {*self._forecast.kinds(), *self._ready, *self._booting.values()}
            kinds = {kind for kind in known if kind and kind.image.digest == digest}
            for kind in kinds:
                self._forecast.forget(kind)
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
                    self._shrink_to(wanted := self._forecast.wanted())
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

    async def _boot(self, unbound: UnboundSession, recipe: Recipe) -> None:
        def find_source() -> str | None:
            if recipe.source and not self._catalog.read.snapshots.exists(volume=recipe.source):
                raise NotFoundError("Its snapshot has been deleted.")
            return recipe.source

        # Only the volume is pinned. A pinned snapshot would outlive the deletion of its sandbox.
        async with self._reclaimer.find_and_pin(find_source):
            await unbound.boot(recipe)
        # A resume would have to put its own CA back.
        if not self._forecast.is_just_saved(recipe):
            await unbound.write_etc_files(recipe.image)

    async def _add(self, kind: Kind) -> None:
        unbound = self._new_session()
        try:
            await (self._boot(unbound, kind) if kind else unbound.start_container(self.usual_size))
        except BaseException as error:
            self._discard(unbound)
            self._forecast.forget(kind)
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
