"""Describes a whole build as plain data: the stages that its target needs, and their steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.control.builds.dockerfile.steps import (
    BindMount,
    Context,
    Copy,
    FromImage,
    FromStage,
    Line,
    Run,
    Scratch,
    Step,
)

Config = Mapping[str, Any]
"""An image's settings as the `config` object of OCI and Docker: `User`, `Env`, `WorkingDir`,
`Entrypoint`, `Cmd`, `Labels`, `ExposedPorts`, `Volumes`, `StopSignal`, `Shell`, `Healthcheck` and
`OnBuild`. Any of them may be absent."""


@dataclass(frozen=True, slots=True)
class Stage:
    """A stage is a `FROM` and what follows it."""

    index: int
    """Its place among all the stages of the Dockerfile, from 0."""
    name: str | None
    line: Line
    base: FromImage | FromStage | Scratch
    steps: tuple[Step, ...]
    """Whatever changes files, beginning with the base's `ONBUILD` triggers."""
    config: Config
    """The settings that the stage ends with."""
    author: str | None = None
    """What `MAINTAINER` said."""


@dataclass(frozen=True, slots=True)
class Plan:
    """A plan is all that a build has to do, checked and expanded before any of it runs."""

    stages: tuple[Stage, ...]
    """The stages that the target needs, each after those that it reads. The target is last."""
    warnings: tuple[str, ...] = ()
    """Sentences for the user, such as about an argument that no `ARG` declares."""

    @property
    def context_patterns(self) -> list[str]:
        """Return patterns, as in `Copy.sources`, for all that the build may read of the context.

        The build also reads what lies below a match, and where a link on the way to one leads.
        """
        steps = (step for stage in self.stages for step in stage.steps)
        return list(dict.fromkeys(each for step in steps for each in context_patterns(step)))


def context_patterns(step: Step) -> list[str]:
    """Return one step's share of `Plan.context_patterns`."""
    if isinstance(step, Copy) and step.origin == Context():
        return [source for source in step.sources if isinstance(source, str)]
    return [
        _without_wildcards(mount.source)
        for mount in (step.mounts if isinstance(step, Run) else ())
        if isinstance(mount, BindMount) and mount.origin == Context()
    ]


def _without_wildcards(path: str) -> str:
    return "".join(f"\\{letter}" if letter in "*?[\\" else letter for letter in path)
