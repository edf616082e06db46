"""Carries out a `RUN`."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from stat import S_IFDIR

from pinfold.control.builds.dockerfile.steps import (
    SCRIPTS_DIRECTORY,
    BindMount,
    CacheMount,
    Context,
    Run,
    Scratch,
    SecretMount,
    TmpfsMount,
    origins,
)
from pinfold.control.builds.steps import network
from pinfold.control.builds.steps.caches import Caches, LentCache, drive_name
from pinfold.control.builds.steps.job import Job, Layer, StepFailedError
from pinfold.control.builds.steps.mounts import MemoryFile, Shown, mounted
from pinfold.control.builds.steps.origins import opened
from pinfold.control.builds.steps.sandboxes import (
    CONTEXT,
    HOSTNAME,
    WORK,
    Share,
    StepSandbox,
    StepSandboxes,
)
from pinfold.control.network.egress import Egress
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.engines.contract import Tmpfs
from pinfold.host.engines.microvm.toolchain import MAX_DRIVES
from pinfold.host.guest import building
from pinfold.host.guest.building import Order, Placement, parcel
from pinfold.host.machine import Host
from pinfold.model.machine.execution import Exit, Identity, Program
from pinfold.model.units import MIB, SECOND_MS, now_ms

_COPIES = f"{WORK}/copies"
"""Bind mounts that are writable, or come from a stage or an image, show a copy that lies here."""
_CAUSES = {
    "out_of_memory": " It ran out of memory. Give the build more.",
    "process_limit": " It reached the limit on processes.",
}


@dataclass(frozen=True, slots=True)
class Runs:
    """Runs a step's command with its mounts, variables and network."""

    _host: Host
    _reclaimer: Reclaimer
    _egress: Egress
    _sandboxes: StepSandboxes
    _caches: Caches

    async def run(self, job: Job, step: Run, layer: Layer, volume: str) -> None:
        secret_files, secret_variables = _secrets(job, step)
        async with contextlib.AsyncExitStack() as stack:
            caches = await self._lend_caches(stack, job, step)
            shares = [Share(each.volume, f"{WORK}/{name}", True) for name, each in caches.items()]
            shares += await self._inputs(stack, job, step)
            if job.config.engine == "microvm" and len(shares) > MAX_DRIVES:
                raise StepFailedError(
                    f"In a microVM, a RUN may have {MAX_DRIVES - 2} caches beside its bind mounts. "
                    "Split it up."
                )
            sandbox = await stack.enter_async_context(
                self._sandboxes.changing(job, layer, volume, shares, online=step.network)
            )
            mounts: list[MemoryFile | Shown | Tmpfs] = [*await network.files(self._egress, sandbox)]
            mounts += *secret_files, *_tmpfs_mounts(job, step), *_script(step)
            mounts += await self._show_caches(job, step, sandbox, caches)
            for number, each in enumerate(step.mounts):
                if isinstance(each, BindMount):
                    mounts.append(await self._show_bind(job, each, sandbox, str(number)))
            env = network.variables(self._egress, job, sandbox) if step.network else {}
            env |= dict(step.proxy_env) | dict(step.env) | secret_variables
            async with (
                mounted(sandbox, mounts, [each.path for each in shares]),
                network.trusting(sandbox, env),
            ):
                await _execute(job, sandbox, Program(step.argv, Identity(step.user), step.cwd, env))

    async def _lend_caches(
        self, stack: contextlib.AsyncExitStack, job: Job, step: Run
    ) -> dict[str, LentCache]:
        uses = defaultdict(list)
        for mount in step.mounts:
            if isinstance(mount, CacheMount):
                uses[drive_name(mount)].append(mount)
        return {
            name: await stack.enter_async_context(self._caches.lent(job, uses[name]))
            for name in sorted(uses)
        }

    async def _inputs(self, stack: contextlib.AsyncExitStack, job: Job, step: Run) -> list[Share]:
        """Return the context if a mount reads it, and a volume for copies if a mount needs one."""
        shares = [Share(job.context, CONTEXT)] if job.context and Context() in origins(step) else []
        if any(isinstance(each, BindMount) and _needs_copy(each) for each in step.mounts):
            volume = await stack.enter_async_context(self._reclaimer.new_volume())
            limit = job.config.resources.disk_bytes
            await self._host.create_volume(volume, "drive", limit_bytes=limit)
            shares.append(Share(volume, _COPIES, True))
        return shares

    async def _show_caches(
        self, job: Job, step: Run, sandbox: StepSandbox, caches: Mapping[str, LentCache]
    ) -> list[Shown]:
        shown, new = [], {name for name, each in caches.items() if each.is_new}
        for mount in step.mounts:
            if not isinstance(mount, CacheMount):
                continue
            place = f"{WORK}/{(name := drive_name(mount))}"
            if name in new:
                new.remove(name)
                await self._fill_cache(job, mount, sandbox, Placement(f"{place}/", staging=True))
            shown.append(Shown(mount.target, place, True, not mount.writable))
        return shown

    async def _fill_cache(
        self, job: Job, mount: CacheMount, sandbox: StepSandbox, placement: Placement
    ) -> None:
        if not isinstance(mount.origin, Scratch):
            async with opened(self._sandboxes, job, mount.origin, sandbox) as origin:
                if not (await origin.survey(mount.source))[0].startswith("d"):
                    raise StepFailedError(f"A cache's source must be a directory: {mount.source}.")
                await origin.copy_to(sandbox.guest, [Order("fr", mount.source, "")], placement)
        now = now_ms() // SECOND_MS
        top = parcel(".", S_IFDIR | mount.mode, uid=mount.uid, gid=mount.gid, seconds=now)
        await building.place(sandbox.guest, placement, top)

    async def _show_bind(
        self, job: Job, mount: BindMount, sandbox: StepSandbox, name: str
    ) -> Shown:
        async with opened(self._sandboxes, job, mount.origin, sandbox) as origin:
            found = (await origin.survey(mount.source))[0]
            source = found[1:]
            if _needs_copy(mount):
                placement, source = Placement(f"{_COPIES}/", staging=True), f"{_COPIES}/{name}"
                await origin.copy_to(sandbox.guest, [Order("fr", mount.source, name)], placement)
        return Shown(mount.target, source, found.startswith("d"), not mount.writable)


def _needs_copy(mount: BindMount) -> bool:
    return mount.writable or not isinstance(mount.origin, Context | Scratch)


def _secrets(job: Job, step: Run) -> tuple[list[MemoryFile], dict[str, str]]:
    files, variables = [], {}
    for mount in step.mounts:
        if not isinstance(mount, SecretMount):
            continue
        if (value := job.secrets.get(mount.id)) is None:
            if mount.required:
                raise StepFailedError(f"It needs the secret {mount.id!r}. Give the build that.")
            continue
        if mount.target:
            files.append(MemoryFile(mount.target, value, mount.mode, mount.uid, mount.gid))
        if mount.variable:
            if b"\0" in value:
                raise StepFailedError(f"The secret {mount.id!r} holds a NUL. Mount it as a file.")
            variables[mount.variable] = os.fsdecode(value)
    return files, variables


def _tmpfs_mounts(job: Job, step: Run) -> Iterator[Tmpfs]:
    """Size each tmpfs. Its files count as the sandbox's memory, so more could never be filled."""
    memory = job.config.resources.memory_mib * MIB
    for mount in step.mounts:
        if isinstance(mount, TmpfsMount):
            yield Tmpfs(mount.target, min(mount.size_bytes or memory // 2, memory))


def _script(step: Run) -> Iterator[MemoryFile]:
    if script := step.script:
        yield MemoryFile(f"{SCRIPTS_DIRECTORY}/{script.name}", os.fsencode(script.text), 0o755)


async def _execute(job: Job, sandbox: StepSandbox, program: Program) -> None:
    running = building.run(sandbox.guest, program, HOSTNAME, cas=network.CAS if sandbox.cas else "")
    async with contextlib.aclosing(running) as events:
        async for event in events:
            if not isinstance(event, Exit):
                await job.output(bytes(event.data))
            elif event.code:
                why = _CAUSES.get(event.cause or "", "")
                failure = StepFailedError(f"The command exited with code {event.code}.{why}")
                failure.exit_code = event.code
                raise failure
