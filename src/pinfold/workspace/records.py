"""This module has a workspace's plain data: the state that finds it again, and its results."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pinfold.model.errors import InvalidRequestError, PinfoldError

_VERSION = 1

CommandStatus = Literal["running", "exited", "timed_out", "killed", "interrupted"]
FileKind = Literal["file", "directory", "symlink", "other"]


@dataclass(frozen=True)
class Source:
    """A source is the git repository that a new workspace starts with.

    It is a clone of `repo`, at `branch` or else the default one; with no `repo` it is empty.
    `new_branch` is then made and checked out.
    """

    repo: str | None = None
    branch: str | None = None
    new_branch: str | None = None

    def __post_init__(self) -> None:
        address = urlsplit(self.repo or "")
        if address.password or (address.username and address.scheme in ("http", "https")):
            raise InvalidRequestError(
                "The repository's URL has a login in it, which would be stored. "
                "Remove it, and give the token as git_token."
            )


@dataclass(frozen=True)
class WorkspaceState:
    """The state says which workspace to connect to. It holds no secret. Save `Workspace.state`.

        WorkspaceState("pinfold")                         a new sandbox
        WorkspaceState("pinfold", source=Source(url))     a new sandbox with a clone
        WorkspaceState("pinfold", name="dev")             the sandbox "dev", which must exist
        WorkspaceState("local", directory="/home/me/app") a directory, with no isolation

    `directory` is the working directory; a relative one in a sandbox starts at the image's own.
    With no `source`, git is left alone. `snapshot_id` is the last checkpoint, or what a new
    workspace starts from. `data` is the backend's own JSON, and empty until it has connected.
    """

    type: str
    name: str | None = None
    directory: str | None = None
    source: Source | None = None
    snapshot_id: str | None = None
    data: Mapping[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        """Return the state as a small value that `json.dumps` takes."""
        return {"version": _VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Rebuild a state from what `to_json` returned."""
        try:
            fields = dict(document)
            if fields.pop("version", _VERSION) > _VERSION:
                raise InvalidRequestError(
                    "A newer Pinfold wrote this workspace's state. Upgrade Pinfold to use it."
                )
            source = fields.pop("source", None)
            return cls(**fields, source=None if source is None else Source(**source))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"This is not a workspace's state: {error}.") from None


@dataclass(frozen=True)
class CommandResult:
    """A result holds a command's status and its output so far.

    `interrupted` means that the workspace stopped or died mid-command: it may have done any part of
    its work. `exit_code` is set only for `exited`. If `truncated`, a stream has lost its middle,
    and a line there says how much.
    """

    id: str
    status: CommandStatus
    exit_code: int | None = None
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False

    @property
    def success(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class FileInfo:
    """This describes one file: `mode` is its permission bits, and `modified` in Unix seconds."""

    name: str
    kind: FileKind
    size: int
    mode: int
    modified: float


@dataclass(frozen=True)
class Notice:
    """A notice tells that the workspace was restarted or restored. `message` is for the model.

    `restarted`: its processes are gone and its files are kept, unless the message says otherwise.

    `restored`: it was lost, and another was made from its last checkpoint or its drives. The new
    one knows none of the old keys, so a command that was in flight must not be sent again.
    """

    kind: Literal["restarted", "restored"]
    message: str


class WorkspaceLostError(PinfoldError):
    """The workspace is gone, with nothing to restore it from: start another."""

    status = 410
    default_code = "workspace_lost"
