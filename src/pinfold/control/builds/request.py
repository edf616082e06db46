"""Defines what a caller asks of a build."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pinfold.control.sandboxes.configuration import ConfigChanges


@dataclass(frozen=True, slots=True)
class BuildRequest:
    """A request is a Dockerfile with its options. The context is asked for once it is needed."""

    name: str
    """The name to give to the image."""
    dockerfile: bytes
    dockerfile_name: str
    """What to call the Dockerfile in errors."""
    context_key: str
    """The caller's name for its context, under which the server keeps a copy for the next build."""
    changes: ConfigChanges
    """The engine, resources and network policy of the steps, and the whole build's timeout."""
    args: Mapping[str, str] = field(repr=False)
    secrets: Mapping[str, bytes] = field(repr=False)
    """What secret mounts show, by id."""
    target: str | None = None
    no_cache: bool = False
