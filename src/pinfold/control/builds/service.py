"""Starts builds, holds them to their limits, and ends them when their callers leave."""

import asyncio
import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator

from pinfold.control.builds.build import Build, Parts
from pinfold.control.builds.reports import Reports
from pinfold.control.builds.request import BuildRequest
from pinfold.control.concurrency import Background
from pinfold.control.sandboxes.configuration import apply_changes, default_config
from pinfold.control.sessions.engines import require_engine
from pinfold.control.storage.images import NamedImage
from pinfold.model.errors import CapacityError, InvalidRequestError, PinfoldError
from pinfold.model.records import SandboxConfig
from pinfold.model.units import MINUTE_MS, SECOND_MS, format_duration

log = logging.getLogger(__name__)

MAX_BUILDS_OF_PROJECT = 16
DEFAULT_TIMEOUT_MS = 60 * MINUTE_MS


class Builds:
    """Runs builds. None is recorded, so whatever a dead server's builds held is garbage."""

    def __init__(self, parts: Parts) -> None:
        self.contexts = parts.contexts
        self._parts = parts
        self._background = Background()
        self._running: Counter[str] = Counter()

    async def close(self) -> None:
        """End the builds that are running, and wait until they have cleaned up."""
        await self._background.close()

    def check(self, project: str, request: BuildRequest) -> SandboxConfig:
        """Refuse a build that could not run, or return the configuration of its steps."""
        settings = self._parts.settings
        config = dataclasses.replace(
            default_config(settings),
            engine=settings.engine.of(project).default,
            timeout_ms=min(DEFAULT_TIMEOUT_MS, settings.limits.timeout),
        )
        config = apply_changes(config, request.changes, settings)
        require_engine(settings, project, config.engine)
        self._parts.policies.without_presets(config, request.changes.network)
        self._parts.images.check_name(project, request.name)
        if self._running[project] >= MAX_BUILDS_OF_PROJECT:
            raise CapacityError(
                f"The project is running {MAX_BUILDS_OF_PROJECT} builds, which is the most. "
                "Wait for one to end."
            )
        return config

    @contextlib.contextmanager
    def running(
        self, project: str, request: BuildRequest, reports: Reports
    ) -> Iterator[asyncio.Task[NamedImage | Exception]]:
        """Run a build during the block, and yield the task that gives its image or its failure.

        If the block ends first, the build is cancelled, and cleans up in the background.
        """
        config = self.check(project, request)
        task = self._background.start(self._outcome(project, request, config, reports))
        self._running[project] += 1

        def ended(_: object) -> None:
            self._running -= Counter([project])
            self._background.start(self._parts.cache.trim(project))
            reports.wake()

        task.add_done_callback(ended)
        try:
            yield task
        finally:
            task.cancel()

    async def _outcome(
        self, project: str, request: BuildRequest, config: SandboxConfig, reports: Reports
    ) -> NamedImage | Exception:
        try:
            async with asyncio.timeout(config.timeout_ms / SECOND_MS) as limit:
                image = await Build(self._parts, project, request, config, reports).run()
        except Exception as error:
            return _timed_out(config) if limit.expired() else error
        log.info("built the image %s/%s", project, request.name)
        return image


def _timed_out(config: SandboxConfig) -> PinfoldError:
    return InvalidRequestError(
        f"The build reached its timeout of {format_duration(config.timeout_ms)}. Give it a longer "
        "one. The steps that finished are cached.",
        code="build_timeout",
    )
