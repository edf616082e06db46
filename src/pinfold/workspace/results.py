"""The plain data that a workspace answers with."""

from dataclasses import dataclass
from typing import Literal

from pinfold.model.errors import PinfoldError

CommandStatus = Literal["running", "exited", "timed_out", "killed", "interrupted"]
FileKind = Literal["file", "directory", "symlink", "other"]


@dataclass(frozen=True)
class CommandResult:
    """How a command stands, with its output so far.

    `interrupted` means that the workspace stopped or died under it: it may have done any part of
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
    """`name` is the path's last part, `mode` its permission bits, `modified` in Unix seconds."""

    name: str
    kind: FileKind
    size: int
    mode: int
    modified: float


@dataclass(frozen=True)
class Notice:
    """Something that happened to the workspace. `message` is written for the model.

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
