"""This module checks which engine a sandbox may have, and makes the engines ready."""

import asyncio
from dataclasses import dataclass, field

from pinfold.control.capacity.quotas import require_disk_space
from pinfold.control.settings import Settings
from pinfold.control.storage.images import Images
from pinfold.host.machine import Host
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.engines import EngineName, MicrovmReport, Renewal
from pinfold.model.machine.execution import Resources
from pinfold.model.machine.images import Progress
from pinfold.model.records import SandboxConfig, Snapshot


def require_engine(
    settings: Settings, project: str, engine: EngineName, snapshot: Snapshot | None = None
) -> None:
    """Refuse an engine that the project or the snapshot rules out. There is no fallback."""
    if engine not in (allowed := settings.engine.of(project).allowed):
        raise InvalidRequestError(
            f"engine: the project {project!r} may use only {' and '.join(allowed)}, not {engine} "
            "(see [engine] in config.toml).",
            code="engine_unavailable",
        )
    if snapshot:
        require_same_engine(engine, snapshot)


def require_pausing(settings: Settings, project: str) -> None:
    if not settings.engine.of(project).pausing:
        raise InvalidRequestError(
            f"pausable: the project {project!r} may not save processes (engine.pausing in "
            "config.toml).",
            code="pausing_unavailable",
        )


def require_same_engine(engine: EngineName, snapshot: Snapshot) -> None:
    if snapshot.engine != engine:
        raise InvalidRequestError(
            f"engine: the snapshot {snapshot.id} holds a {snapshot.engine}'s files, which a "
            f"{engine} cannot start from. Move the files on a drive, or with `pinfold cp`.",
            code="engine_mismatch",
        )


def require_changeable(before: SandboxConfig, after: SandboxConfig) -> None:
    """Refuse a change to the engine or the disk now, rather than when the sandbox next resumes."""
    if after.engine != before.engine:
        raise InvalidRequestError(
            f"engine: a sandbox keeps the one it was created with, here {before.engine}.",
            code="engine_mismatch",
        )
    if after.engine == "microvm" and after.resources.disk_bytes < before.resources.disk_bytes:
        raise InvalidRequestError("resources.diskBytes: a virtual machine's disk cannot shrink.")


@dataclass(frozen=True, slots=True)
class Engines:
    """Reports on the engines and prepares them, for `pinfold setup` and `pinfold doctor`."""

    _settings: Settings
    _usual_size: Resources
    _host: Host
    _images: Images
    _proving: asyncio.Lock = field(default_factory=asyncio.Lock)

    def microvm_report(self) -> MicrovmReport:
        return self._host.microvm_report()

    async def prepare_microvm(
        self, project: str, image: str | None, progress: Progress, renewal: Renewal
    ) -> None:
        """Build what a microVM of the default size needs in order to boot."""
        require_engine(self._settings, project, "microvm")
        require_disk_space(self._host.volumes)
        async with self._images.pinned(project, image) as base:
            await self._host.prepare_microvm(base.digest, self._usual_size, progress, renewal)

    @property
    def has_criu(self) -> bool:
        return self._host.container_pausing.is_prepared

    async def prove_pausing(self, project: str, progress: Progress) -> None:
        """Fetch CRIU if need be, and save and restore a throwaway container with it."""
        require_engine(self._settings, project, "container")
        require_pausing(self._settings, project)
        await self._host.container_pausing.prepare(progress)
        async with self._proving:
            progress("Saving and restoring a container")
            await self._host.container_pausing.prove()
