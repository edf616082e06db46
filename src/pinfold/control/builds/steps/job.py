"""A job is what all the steps of one build share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from pinfold.control.builds.dockerfile.steps import FromImage, FromStage
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import BaseImage, SandboxConfig


@dataclass(frozen=True, slots=True)
class Layer:
    """A layer is a stage's files at one point: an image, and the sealed volume of changes to it."""

    image: BaseImage
    volume: str | None = None


@dataclass(frozen=True, slots=True)
class Job:
    """Gives a step its project, limits and inputs. Whoever builds keeps all of them pinned."""

    project: str
    config: SandboxConfig
    """The engine, the resources and the network policy of each step's sandbox."""
    context: str | None
    """A volume like a drive's, with only those files that `.dockerignore` lets through."""
    secrets: Mapping[str, bytes] = field(repr=False)
    layer_of: Callable[[FromStage | FromImage], Layer]
    tools: Callable[[], Awaitable[BaseImage]]
    """Returns the built-in image, whose programs fetch and decompress for `ADD`."""
    output: Callable[[bytes], Awaitable[None]]
    """Receives what a command writes to its stdout and stderr."""
    fresh_caches: bool = False
    """Whether each cache mount starts empty the first time that this build uses it."""
    used_caches: set[str] = field(default_factory=set)


class StepFailedError(InvalidRequestError):
    """A step could not be carried out, for a reason that lies in the Dockerfile or its inputs."""

    default_code = "step_failed"
    exit_code: int | None = None
    refused: tuple[str, ...] = ()
    """The hosts that the step tried to reach, and that the policy does not allow."""
