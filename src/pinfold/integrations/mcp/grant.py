"""What the operator lets a model have. No tool takes an argument that goes into it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client

OnExit = Literal["stop", "delete", "keep"]


@dataclass(frozen=True, kw_only=True)
class Grant:
    client: Client
    settings: Mapping[str, Any] = field(repr=False)
    """Options of `Sandbox.create`, for each new sandbox."""
    mounts: Mapping[str, Mount]
    """The default sandbox gets all of them, and the others those that are read-only."""
    ports: Sequence[int]
    """The only ports that may have previews. If there are none, any may."""
    env: Mapping[str, str] = field(repr=False)
    sandboxes: Sequence[str]
    """Existing ones, used as they are. The first is the default."""
    directory: str | None
    idle_seconds: float
    max_sandboxes: int
    max_drives: int
    drive_size: str
    on_exit: OnExit
