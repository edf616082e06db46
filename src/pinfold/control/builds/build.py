"""Carries out one build: its stages in order, and each step from the cache or in a sandbox."""

import contextlib
import dataclasses
import functools
from dataclasses import dataclass

from pinfold.control.builds import keys
from pinfold.control.builds.context import ContextCopy, Contexts
from pinfold.control.builds.dockerfile.planning import plan_build
from pinfold.control.builds.dockerfile.stages import Config, Stage, context_patterns
from pinfold.control.builds.dockerfile.steps import (
    Context,
    FromImage,
    FromStage,
    Line,
    Origin,
    Scratch,
    Step,
    origins,
)
from pinfold.control.builds.failures import FailedSteps, shell_command
from pinfold.control.builds.pulls import require_pullable
from pinfold.control.builds.reports import Reports
from pinfold.control.builds.request import BuildRequest
from pinfold.control.builds.steps.job import Job, Layer, StepFailedError
from pinfold.control.builds.steps.runner import StepRunner
from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.quotas import require_disk_space
from pinfold.control.concurrency import KeyedLocks
from pinfold.control.network.registries import Registries
from pinfold.control.sandboxes.policies import Policies
from pinfold.control.settings import Settings
from pinfold.control.storage.build_cache import BuildCache
from pinfold.control.storage.image_maker import ImageMaker
from pinfold.control.storage.images import Images, NamedImage
from pinfold.control.storage.reclaim import Reclaimer
from pinfold.host.machine import Host
from pinfold.host.threads import in_thread
from pinfold.model.egress.policy import Policy, without_secrets
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import BUILTIN_IMAGES, DEFAULT_IMAGE
from pinfold.model.records import BaseImage, CacheEntry, SandboxConfig, new_id
from pinfold.model.units import now_ms

_SHOWN_CHARACTERS = 200


@dataclass(frozen=True, slots=True)
class Parts:
    """These are the parts of control that every build uses."""

    settings: Settings
    host: Host
    reclaimer: Reclaimer
    admission: Admission
    images: Images
    registries: Registries
    image_maker: ImageMaker
    policies: Policies
    cache: BuildCache
    contexts: Contexts
    failed_steps: FailedSteps
    runner: StepRunner
    locks: KeyedLocks = dataclasses.field(default_factory=KeyedLocks)
    """A lock for each step and each image, so that builds that overlap run or pull it only once."""


@dataclass(frozen=True, slots=True)
class _Files:
    """These are a stage's files at one point."""

    id: str
    """The cache entry that holds them, or else the image's digest. A step that is run again gives
    a new id, and so new keys to all the steps that read its result."""
    layer: Layer


class Build:
    """A build runs once. All that it pins, and its place on the machine, last until it ends."""

    def __init__(
        self,
        parts: Parts,
        project: str,
        request: BuildRequest,
        config: SandboxConfig,
        reports: Reports,
    ) -> None:
        self._parts = parts
        self._project = project
        self._request = request
        self._config = config
        self._reports = reports
        self._held = contextlib.AsyncExitStack()
        self._files: dict[FromStage | FromImage | Scratch, _Files] = {}
        self._configs: dict[str, SandboxConfig] = {}
        """The configuration for steps on each image, since a preset's hosts depend on that."""
        self._context = ContextCopy(None, {})
        self._used: list[str] = []
        self._used_caches: set[str] = set()
        self._is_admitted = False

    async def run(self) -> NamedImage:
        request = self._request
        async with self._held:
            self._held.push_async_callback(self._parts.cache.note_use, self._used)
            plan = await plan_build(
                request.dockerfile,
                name=request.dockerfile_name,
                args=request.args,
                target=request.target,
                config_of=self._config_of,
            )
            for warning in plan.warnings:
                self._reports.say("warning", warning)
            # This comes first, since those files may be what fills the project's quota.
            await self._parts.failed_steps.forget(self._project, request.name)
            if patterns := plan.context_patterns:
                await self._fetch_context(patterns)
            for stage in plan.stages:
                label = f"{stage.name or f'stage {stage.index}'} " if plan.stages[1:] else ""
                files = self._files[FromStage(stage.index)] = await self._stage(stage, label)
            return await self._image(files.layer, plan.stages[-1])

    async def _fetch_context(self, patterns: list[str]) -> None:
        name = self._request.context_key
        fetched = self._parts.contexts.fetched(self._project, name, patterns, self._reports)
        self._context = await self._held.enter_async_context(fetched)
        self._used += [self._context.entry.id] if self._context.entry else []

    async def _config_of(self, reference: str) -> Config:
        files = await self._origin(FromImage(reference))
        return self._parts.images.get(files.layer.image.digest).config.to_oci()

    async def _origin(self, origin: FromStage | FromImage | Scratch) -> _Files:
        if origin not in self._files:
            if isinstance(origin, FromImage):
                base = await self._find_or_pull(origin.reference)
            else:
                base = await self._held.enter_async_context(self._parts.images.empty())
            self._files[origin] = _Files(base.digest, Layer(base, None))
        return self._files[origin]

    async def _find_or_pull(self, reference: str) -> BaseImage:
        parts, project = self._parts, self._project
        pinned = functools.partial(parts.images.pinned, project, reference)
        async with parts.locks.hold(project, "image", reference):
            try:
                return await self._held.enter_async_context(pinned())
            except NotFoundError:
                if reference.removesuffix(":latest") in BUILTIN_IMAGES:
                    raise
            policy = parts.policies.without_presets(self._config, self._request.changes.network)
            require_pullable(reference, policy)
            wiring = await parts.registries.guarded(reference, policy.denied_cidrs)
            progress = functools.partial(self._reports.say, "status")
            await parts.images.pull(project, reference, reference, progress, None, wiring)
            return await self._held.enter_async_context(pinned())

    async def _stage(self, stage: Stage, label: str) -> _Files:
        total = len(stage.steps) + 1
        self._reports.say("step", f"[{label}1/{total}] {_shown(stage.line)}")
        files = await self._origin(stage.base)
        for number, step in enumerate(stage.steps, 2):
            try:
                files = await self._step(step, files, f"[{label}{number}/{total}]")
            except PinfoldError as error:
                where = f"{self._request.dockerfile_name}, line {step.line.number}"
                error.message = f"{where}: {_shown(step.line)}: {error.message}"
                error.details["line"] = step.line.number
                raise
        return files

    async def _step(self, step: Step, before: _Files, place: str) -> _Files:
        """Return the files after a step, which is run unless the cache has them."""
        cache, request, base = self._parts.cache, self._request, before.layer.image
        read = [await self._id_of(origin, step) for origin in origins(step)]
        key = keys.step_key(step, self._config.engine, before.id, read, request.secrets)
        config = await self._config_for(step, base)
        async with self._parts.locks.hold(self._project, key):
            entry = await self._held.enter_async_context(cache.pinned(self._project, key))
            may_reuse = keys.is_repeatable(step) and (not request.no_cache or self._made(entry))
            if entry and may_reuse and keys.covers(config.network, entry.network):
                self._reports.say("cached", f"{place} {_shown(step.line)}")
            else:
                self._reports.say("step", f"{place} {_shown(step.line)}")
                entry = await self._run(step, before, config, key)
        self._used.append(entry.id)
        return _Files(entry.id, Layer(base, entry.volume))

    def _made(self, entry: CacheEntry | None) -> bool:
        """Say whether another stage of this build has been through the same step."""
        return entry is not None and entry.id in self._used

    async def _id_of(self, origin: Origin, step: Step) -> str:
        if isinstance(origin, Context):
            return await in_thread(self._context.digest, context_patterns(step))
        return "" if isinstance(origin, Scratch) else (await self._origin(origin)).id

    async def _config_for(self, step: Step, base: BaseImage) -> SandboxConfig:
        if not keys.uses_network(step):
            return dataclasses.replace(self._config, network=Policy("deny-all"))
        if base.digest not in self._configs:
            self._configs[base.digest] = await self._parts.policies.applied(
                self._project, self._config, self._request.changes.network, base
            )
        return self._configs[base.digest]

    async def _run(self, step: Step, before: _Files, config: SandboxConfig, key: str) -> CacheEntry:
        parts, project, layer = self._parts, self._project, before.layer
        await self._admit()
        volume = await self._held.enter_async_context(parts.reclaimer.new_volume())
        try:
            await parts.runner.run(self._job(config), step, layer, volume)
        except StepFailedError as error:
            error.details |= {"exitCode": error.exit_code, "output": self._reports.last_output}
            error.details["refused"] = error.refused
            # There may be no files to keep, or no room. The step's own failure matters more.
            with contextlib.suppress(OSError, PinfoldError):
                name, image = self._request.name, parts.images.get(layer.image.digest)
                kept = await parts.failed_steps.keep(project, name, layer.image, volume, config)
                error.details |= {"snapshotId": kept.id, "shell": shell_command(kept, image, step)}
            raise
        await parts.host.seal_volume(volume, "layer")
        entry = CacheEntry(
            new_id("cache"),
            project,
            key,
            now_ms(),
            volume,
            size_bytes=await parts.host.volumes.size(volume),
            parent_id=before.id if layer.volume else None,
            network=without_secrets(config.network),
        )
        inherited = await parts.host.volumes.size(layer.volume) if layer.volume else 0
        await parts.cache.add(entry, inherited_bytes=inherited)
        return entry

    async def _admit(self) -> None:
        """Check that there is room for a step. The first takes one session's place for them all."""
        admission = self._parts.admission
        require_disk_space(self._parts.host.volumes)
        admission.quotas.require_storage(self._project)
        if not self._is_admitted:
            async with admission.admitted(self._project, self._config):
                self._is_admitted = True
            self._held.callback(admission.release, self._project, self._config.resources)

    def _job(self, config: SandboxConfig) -> Job:
        async def tools() -> BaseImage:
            return (await self._origin(FromImage(DEFAULT_IMAGE))).layer.image

        return Job(
            project=self._project,
            config=config,
            context=self._context.entry.volume if self._context.entry else None,
            secrets=self._request.secrets,
            layer_of=lambda origin: self._files[origin].layer,
            tools=tools,
            output=self._reports.add_output,
            fresh_caches=self._request.no_cache,
            used_caches=self._used_caches,
        )

    async def _image(self, layer: Layer, stage: Stage) -> NamedImage:
        """Name the image of a stage's last layer. The same layer gives the same image again."""
        name, config = self._request.name, ImageConfig.from_oci(stage.config, author=stage.author)
        if self._is_admitted:
            self._reports.say("status", f"Making the image {name}")
        return await self._parts.image_maker.from_layer(
            self._project, name, layer.image, layer.volume, self._config.engine, config
        )


def _shown(line: Line) -> str:
    text = " ".join(line.text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
