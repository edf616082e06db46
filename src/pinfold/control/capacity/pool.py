"""The warm pool: blank sessions, booted before anyone asks. One that is taken never comes back."""

import asyncio
import contextlib
import logging
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.demand import Demand, share_out
from pinfold.control.capacity.unbound import Recipe, UnboundSession
from pinfold.control.context import Context
from pinfold.control.sandboxes.configuration import default_config
from pinfold.control.storage.images import Images
from pinfold.model.errors import NotFoundError, PinfoldError

log = logging.getLogger(__name__)

Kind = Recipe | None
"""Blanks of one kind can stand in for each other. None is a container that has no files yet, which
can take any image or snapshot."""

_REVIEW_S = 5
_LULL_S = 0.04
"""After a create, so that its first command has the machine."""
_LONGEST_WAIT_FOR_LULL_S = 1
_SLOW_CREATE_S = 1
"""One that takes longer is waiting for something else, such as its source."""
_REST_AFTER_FAILURE_S = 30
_DISCARDS_AT_ONCE = 16


class Pool:
    def __init__(self, context: Context, admission: Admission) -> None:
        self._context = context
        self._admission = admission
        self._settings = context.settings.pool
        self._usual_size = default_config(context.settings).resources
        self._ready: defaultdict[Kind, deque[UnboundSession]] = defaultdict(deque)
        self._booting: dict[asyncio.Task[None], Kind] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._discards = asyncio.Semaphore(_DISCARDS_AT_ONCE)
        self._demand = Demand[Kind](self._settings.window / 1000)
        self._changed = asyncio.Event()
        self._serving = 0
        self._asked_at = self._served_at = self._resting_until = 0.0
        self._keeper: asyncio.Task[None] | None = None
        admission.on_shortage = lambda: self._shrink_to(Counter())
        context.reclaimer.before_image_removal = self._give_up_image

    @contextlib.contextmanager
    def serving(
        self, recipe: Recipe, *, has_files: bool, has_drives: bool
    ) -> Iterator[UnboundSession]:
        """The blank that is furthest along. Refilling waits for the block."""
        kinds: list[Kind]
        if recipe.engine == "container":
            # Its limits are set when it is bound.
            kinds = [None] if has_files else [self._container_of(recipe.image), None]
        else:
            kinds = [] if has_files or has_drives else [recipe]
        asked_at = self._asked_at = time.monotonic()
        self._serving += 1
        try:
            yield next(filter(None, map(self._take, kinds)), None) or UnboundSession(self._context)
            # Only now: what cannot be booted is not worth booting in advance.
            if kinds:
                self._demand.note(kinds[0], asked_at)
        finally:
            self._serving -= 1
            self._served_at = time.monotonic()
            self._changed.set()

    def start(self) -> None:
        if self._settings.most:
            self._keeper = self._context.background.start(self._keep())

    async def close(self) -> None:
        await _cancel([*filter(None, [self._keeper]), *self._booting])
        self._shrink_to(Counter())
        await self._until_discarded()

    def _take(self, kind: Kind) -> UnboundSession | None:
        while self._ready.get(kind):
            blank = self._ready[kind].popleft()
            if not blank.has_died:
                return blank
            self._discard(blank)
        return None

    async def _keep(self) -> None:
        while True:
            try:
                await self._lull()
                self._changed.clear()
                self._shrink_to(wanted := self._wanted())
                if self._boot_one_of(wanted):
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
        held.update({kind: len(blanks) for kind, blanks in self._ready.items()})
        for kind in sorted(wanted - held, key=held.__getitem__):
            if self._has_room_for(kind):
                task = self._context.background.start(self._add(kind))
                self._booting[task] = kind
                task.add_done_callback(self._booted)
                return True
        return False

    async def _lull(self) -> None:
        """A machine that is never idle still gets a blank now and then."""
        give_up_at = time.monotonic() + _LONGEST_WAIT_FOR_LULL_S
        while (now := time.monotonic()) < give_up_at:
            creating = self._serving and now < self._asked_at + _SLOW_CREATE_S
            busy = creating or now < self._served_at + _LULL_S
            if not busy and self._context.host.has_idle_cpu():
                return
            await asyncio.sleep(_LULL_S / 2)

    def _has_room_for(self, kind: Kind) -> bool:
        kinds = (kind, *self._booting.values())
        return (
            time.monotonic() >= self._resting_until
            and self._context.host.volumes.room().level == "ok"
            and self._admission.has_spare_room(k.engine if k else "container" for k in kinds)
        )

    def _wanted(self) -> Counter[Kind]:
        settings, peaks = self._settings, self._demand.peaks(time.monotonic())
        machines: dict[Kind, int] = {
            kind: peaks.pop(kind) for kind in [*peaks] if kind and kind.engine == "microvm"
        }
        if self._context.settings.engine.of("").default == "container":
            peaks.setdefault(None, 0)
            with contextlib.suppress(NotFoundError):
                default = Images(self._context).resolve("", None).digest
                peaks.setdefault(self._container_of(default), 0)
        containers = {kind: max(count, settings.spare) for kind, count in peaks.items()}
        return share_out({**share_out(machines, settings.microvms), **containers}, settings.most)

    def _container_of(self, image: str) -> Recipe:
        return Recipe("container", image, self._usual_size)

    async def _add(self, kind: Kind) -> None:
        blank = UnboundSession(self._context)
        try:
            await (blank.boot(kind) if kind else blank.start_shell())
        except BaseException as error:
            self._discard(blank)
            self._demand.forget(kind)
            if isinstance(error, Exception):
                self._resting_until = time.monotonic() + _REST_AFTER_FAILURE_S
            if not isinstance(error, OSError | PinfoldError):
                raise
            log.warning("a blank session could not be booted for the pool: %s", error)
        else:
            self._ready[kind].append(blank)

    def _booted(self, task: asyncio.Task[None]) -> None:
        del self._booting[task]
        self._changed.set()

    def _shrink_to(self, wanted: Counter[Kind]) -> None:
        for kind, blanks in [*self._ready.items()]:
            for blank in [each for each in blanks if each.has_died]:
                blanks.remove(blank)
                self._discard(blank)
            while len(blanks) > wanted[kind]:
                self._discard(blanks.popleft())
            if not blanks:
                del self._ready[kind]

    def _discard(self, blank: UnboundSession) -> None:
        """Not by the teardown, whose backlog a shrinking pool would fill ahead of deletes."""

        async def in_turn() -> None:
            async with self._discards:
                await blank.discard()

        task = self._context.background.start(in_turn())
        self._leaving.add(task)
        task.add_done_callback(self._leaving.discard)

    async def _until_discarded(self) -> None:
        if self._leaving:
            await asyncio.wait([*self._leaving])

    async def _give_up_image(self, digest: str) -> None:
        known = {*self._demand.peaks(time.monotonic()), *self._ready, *self._booting.values()}
        kinds = {kind for kind in known if kind and kind.image == digest}
        for kind in kinds:
            self._demand.forget(kind)
        await _cancel([task for task, kind in self._booting.items() if kind in kinds])
        for kind in kinds:
            for blank in self._ready.pop(kind, ()):
                self._discard(blank)
        # Those that were booting or leaving already lie on it too.
        await self._until_discarded()


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
