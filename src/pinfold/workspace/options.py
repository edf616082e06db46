"""What a caller gives at each connection, apart from the state."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinfold.workspace.interface import Workspace

Hook = Callable[["Workspace"], Awaitable[None]]


@dataclass(frozen=True)
class Hooks:
    """Async functions of the workspace. Errors of the first two propagate; others are logged.

    They run only while this process is connected. A sandbox's deadline does not depend on them:
    the server stops it and saves its files.
    """

    after_start: Hook | None = None
    """At the end of `connect`, on reconnecting too."""
    on_state_change: Hook | None = None
    """`workspace.state` has changed since `connect` returned: save it."""
    before_stop: Hook | None = None
    """Before `stop`, while commands still run."""
    on_timeout: Hook | None = None
    """30 seconds before `expires_at`. It stops nothing, and may call `extend_timeout`."""
    on_timeout_extended: Hook | None = None
    """After `extend_timeout`."""


@dataclass(frozen=True)
class WorkspaceOptions:
    """`image`, `ports`, `allow`, `drives` and `timeout` shape a new workspace only.

    Reconnecting never applies them; the state remembers them for a restore. The others are not
    stored, so give them every time. A backend refuses an option that it cannot honour.
    """

    create: bool = False
    """Make the workspace that the state names, if it has never existed. To leave no orphan after
    a crash, choose the name and save it first, then connect with this."""
    image: str | None = None
    ports: Sequence[int] = ()
    allow: Sequence[str] | None = None
    """The domains and presets (`pypi`, `npm`...) to allow. Empty allows nothing, `["*"]`
    everything, and None leaves it to the backend. The source's host is added."""
    drives: Mapping[str, str] = field(default_factory=dict)
    """Names of drives to write to, by mount path."""
    timeout: float | None = None
    """Seconds from each start until a sandbox stops, keeping its files. `local` never stops."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to every command's environment."""
    user: str | None = None
    """Who runs commands and owns new files: "root", a user of the sandbox, or else the image's."""
    git_token: str | None = field(default=None, repr=False)
    """Opens the source's repository and no other. Commands never see it."""
    git_username: str = "x-access-token"
    """The login that goes with `git_token`."""
    git_name: str = "Pinfold"
    git_email: str = "agent@pinfold.invalid"
    """With `git_name`, the author in a repository made from a `Source`."""
    hooks: Hooks = Hooks()
    backend: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For one type of backend. `pinfold` takes `client` and the options of `Sandbox.create`;
    `local` takes `records`, the directory for its commands' output."""
