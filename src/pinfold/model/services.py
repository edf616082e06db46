"""A service is a command that a sandbox runs in every session."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

RestartPolicy = Literal["always", "on-failure", "never"]
"""After which exits a service is started again within a session."""
ServiceStatus = Literal["starting", "ready", "restarting", "finished", "failed", "stopped"]
"""A service's status. One that is "finished" or "failed" runs again with the next session."""

DEFAULT_GRACE_MS = 10_000
MAX_GRACE_MS = 60_000
DEFAULT_WAIT_MS = 60_000
"""How long a call waits for a service to be ready, unless it says otherwise."""
MAX_WAIT_MS = 3_600_000


@dataclass(frozen=True, slots=True)
class Service:
    """This defines a service. It is one of its sandbox's options."""

    name: str
    argv: tuple[str, ...]
    port: int | None = None
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    user: str | None = None
    """The user to run as, or None for the administrator."""
    sudo: bool = False
    confined: bool = False
    """Whether a token for `user` added it, so that it must never run with more rights."""
    restart: RestartPolicy = "always"
    stop_signal: int = 15
    grace_ms: int = DEFAULT_GRACE_MS
    """How long it has to exit after its `stop_signal`, before it is killed."""
    sequence: int = field(default=0, compare=False)
    """When it was defined, in the order of ids. An older run is of a definition it replaced."""
