"""What finds a workspace again: a little JSON, with no secret in it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from pinfold.model.errors import InvalidRequestError

_VERSION = 1


@dataclass(frozen=True)
class Source:
    """The git repository that a new workspace starts with.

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
    """Says which workspace to connect to. `Workspace.state` gives the one to save.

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
        """A value for `json.dumps`."""
        return {"version": _VERSION, **asdict(self)}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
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
