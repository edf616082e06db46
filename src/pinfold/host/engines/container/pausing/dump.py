"""Dumps a container: parks its guest, has criu stop and save each process, and puts all that back.

The cgroup is not frozen first. On v1, criu would then wait for ever on a process that is stopped.
"""

import contextlib
import logging
import math
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path

from pinfold.host.cancellation import uninterrupted
from pinfold.host.engines.container import parking, staging
from pinfold.host.engines.container.engine import ContainerEngine
from pinfold.host.engines.container.instance import Container
from pinfold.host.engines.container.pausing import (
    cgroups,
    descriptors,
    host_mounts,
    image_edits,
    manifest,
    survey,
)
from pinfold.host.engines.container.pausing.criu import Criu, CriuError, Job, running
from pinfold.host.engines.pausing import DumpError
from pinfold.host.linux.files import closing_fd
from pinfold.host.threads import in_thread
from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

_SEARCHED_FIRST = ("home", "tmp", "vercel", "workspace", "root")
_MOST_SEARCHED = 256
_PID = re.compile(r"(?i)\b(?:pid|tid|task|thread|process)\b:? ?(\d+)")
_LONGEST_CAUSE = 300
_RETRYING_S = 5
"""This counts from the first failure, since one try can take as long on a busy machine."""


class Dump:
    """Takes one container through one dump."""

    def __init__(self, engine: ContainerEngine, container: Container, directory: Path) -> None:
        self._engine = engine
        self._container = container
        self._cgroup = container.cgroup.joined()
        self._directory = directory
        self._most_bytes = 0
        self._mounts: list[str] = []
        self._drives: dict[str, bool] = {}
        self._threads: list[survey.Thread] = []

    @contextlib.asynccontextmanager
    async def held(self, toolchain: Path) -> AsyncIterator[None]:
        """Implement `Pausing.dumped`."""
        container = self._container
        async with container.freeze_lock, contextlib.AsyncExitStack() as stack:
            last_try = math.inf
            while True:
                await container.guest.close_between_drafts()
                try:
                    criu = await self._start(toolchain, stack)
                    await self._stop(criu)
                    break
                except (CriuError, UnavailableError, OSError) as error:
                    # criu cannot stop a process that it meets halfway through its exit.
                    last_try = min(last_try, time.monotonic() + _RETRYING_S)
                    gave_up = isinstance(error, CriuError) and criu.exit_code is not None
                    if not gave_up or time.monotonic() >= last_try:
                        raise DumpError(self._explain(error)) from error
                    await stack.aclose()
                    await in_thread(self._empty_directory)
            try:
                await self._save(criu)
                # They then stay still even if criu is killed.
                await stack.enter_async_context(self._cgroup.frozen())
            except (CriuError, UnavailableError, OSError) as error:
                raise DumpError(self._explain(error)) from error
            yield

    async def _start(self, toolchain: Path, stack: contextlib.AsyncExitStack) -> Criu:
        container = self._container
        try:
            number = parking.referrals_descriptor(self._cgroup)
            referrals = stack.enter_context(closing_fd(container.init.copy_descriptor(number)))
            criu = await stack.enter_async_context(running(self._job(toolchain)))
        except BaseException:
            await uninterrupted(container.connect())
            raise
        stack.push_async_callback(lambda: uninterrupted(self._put_back(criu, referrals)))
        criu.reap_later(container.pid)
        return criu

    def _job(self, toolchain: Path) -> Job:
        pid, cgroup = self._container.pid, self._cgroup
        provided = {host_mounts.GUEST, *host_mounts.sources(cgroup)}
        mounts = host_mounts.mounts_of(pid)
        self._drives = {
            point: mounts[point].startswith("ro") for point in filter(host_mounts.is_drive, mounts)
        }
        self._mounts = [point for point in mounts if point in provided or point in self._drives]
        self._most_bytes = 2 * cgroup.memory_limit()
        hold = "hold", str(pid), str(parking.referrals_descriptor(cgroup))
        steps = [*cgroups.show_to_criu(cgroup), hold]
        arguments = [
            *("dump", "--tree", str(pid), "--leave-running"),
            *("--ghost-limit", str(min(self._most_bytes, (1 << 32) - 1)), "--link-remap"),
            # A file handle would name the original's file, where a restore has a copy.
            *("--skip-in-flight", "--force-irmap", *self._places_of_watches()),
            *(f"--external=mnt[{point}]:{index}" for index, point in enumerate(self._mounts)),
            *cgroups.arguments(cgroup, dumping=True),
        ]
        own = self._engine.cgroups.session(cgroup.name + parking.CRIU_SUFFIX)
        # Shared memory comes on top of what the survey counts.
        room = self._most_bytes + cgroup.memory_limit()
        stages = "pre-dump", "network-lock", "post-dump"
        return Job(toolchain, own, self._directory, room, steps, arguments, stages)

    def _places_of_watches(self) -> Iterator[str]:
        """Have criu search the whole root, since an overlay cannot name a file that is watched."""
        with os.scandir(f"/proc/{self._container.pid}/root") as entries:
            found = [each.name for each, _ in zip(entries, range(_MOST_SEARCHED), strict=False)]
        for name in sorted(found, key=lambda each: (each not in _SEARCHED_FIRST, each == "usr")):
            if name not in staging.MOUNT_POINTS:
                yield f"--irmap-scan-path=/{name}"

    async def _stop(self, criu: Criu) -> None:
        """Park the guest, and have criu stop every process."""
        self._threads = await in_thread(survey.list_threads, self._cgroup)
        survey.refuse_traced(self._threads)
        await criu.reach("pre-dump")
        await parking.park(self._container)
        await criu.reach("network-lock")

    def _empty_directory(self) -> None:
        for each in self._directory.iterdir():
            each.unlink()

    async def _save(self, criu: Criu) -> None:
        found = await in_thread(self._survey)
        await criu.reach("post-dump")
        await in_thread(self._complete, found)

    def _survey(self) -> manifest.Manifest:
        guest, threads = self._container.pid, survey.list_threads(self._cgroup)
        self._threads = threads
        survey.refuse_what_would_be_lost(threads, guest)
        opened = descriptors.look_at(threads, self._drives, self._most_bytes)
        processors = sorted(os.sched_getaffinity(guest))
        chosen = {each.id_inside: os.sched_getaffinity(each.id) for each in threads}
        return manifest.Manifest(
            machine=manifest.describe_machine(self._engine.ids, self._cgroup),
            mount_flags=host_mounts.mounts_of(guest),
            mounts=self._mounts,
            drives=self._drives,
            open_drive_files=opened.open_drive_files,
            owners=opened.owners,
            filter="",
            capabilities=next(int(t.status["CapBnd"], 16) for t in threads if t.id == guest),
            cgroups=list(cgroups.list_added(self._cgroup)),
            confinement={each.id_inside: each.confinement for each in threads},
            affinities={
                thread: [processors.index(each) for each in own]
                for thread, own in chosen.items()
                if own < set(processors)
            },
            sizes={},
        )

    def _complete(self, found: manifest.Manifest) -> None:
        descriptors.refuse_views_of_memory(self._directory)
        found = replace(found, filter=image_edits.drop_referral_filters(self._directory).hex())
        image_edits.redirect_cgroups(self._directory, cgroups.moves(self._cgroup))
        program = self._directory / manifest.GUEST_PROGRAM
        shutil.copyfile(f"/proc/{self._container.pid}/exe", program)
        replace(found, sizes=manifest.sizes_in(self._directory)).write(self._directory)

    async def _put_back(self, criu: Criu, referrals: int) -> None:
        container = self._container
        if container.killed:
            # criu is killed too, or it would remove the links that it made for the dump's files.
            self._cgroup.kill_all()
            return
        await criu.abandon()
        try:
            if criu.was_killed:
                await in_thread(parking.unlock_network, container)
            await parking.carry_on(container, referrals)
        except (OSError, UnavailableError) as error:
            log.error("session %s did not outlast its dump: %s", self._cgroup.name, error)

    def _explain(self, error: Exception) -> str:
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE]
        by_id = {str(each.id): each for each in self._threads}
        mentioned = _PID.findall("\n".join(error.errors)) if isinstance(error, CriuError) else []
        # criu does not say which process has lost its first thread.
        leaderless = (each for each in self._threads if str(each.process) not in by_id)
        culprit = next((by_id[each] for each in mentioned if each in by_id), next(leaderless, None))
        return f"{culprit} cannot be saved: {cause}" if culprit else cause
