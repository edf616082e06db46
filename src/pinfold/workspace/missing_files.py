"""Reads the note that an upload leaves of the files that it held back, to pass it on to a model."""

from contextlib import suppress
from pathlib import PurePosixPath

from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.workspace.interface import Workspace

NOTE = ".git/pinfold-held-back.md"
"""Where the note is in an uploaded directory. Git shows nothing there, and nothing comes back."""
HEADING = "# Files that Pinfold held back"
MAX_BYTES = 20_000


async def note_on_missing_files(workspace: Workspace) -> str:
    """Return the note of the upload that holds the working directory, or "" if there is none."""
    if not workspace.isolated:  # Nothing is uploaded to this machine.
        return ""
    start = PurePosixPath(workspace.working_directory)
    for directory in (start, *start.parents)[:-1]:
        with suppress(NotFoundError, InvalidRequestError):
            note = await workspace.read_file(str(directory / NOTE), max_size=MAX_BYTES)
            return note.decode(errors="replace").strip()
    return ""
