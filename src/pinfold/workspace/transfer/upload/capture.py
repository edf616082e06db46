"""Choosing the local files that may leave, and copying them."""

from collections.abc import Container
from pathlib import Path

from pinfold.model.errors import TooLargeError
from pinfold.workspace.transfer.git.listing import list_files
from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.records import Progress
from pinfold.workspace.transfer.safety.rules import Rules
from pinfold.workspace.transfer.upload.reading import Capture, Job, read_all

MAX_FILES = 1_000_000


def capture(
    root: Path,
    rules: Rules,
    objects: Objects,
    progress: Progress,
    *,
    stored: Container[str] = (),
) -> Capture:
    """`stored` has the ids of contents that need no second copy."""
    paths = sorted({*list_files(root, objects.directory), *rules.include})
    if len(paths) > MAX_FILES:
        raise TooLargeError(f"{root} has over {MAX_FILES:,} files. Have git ignore some.")
    notes = {path: note for path in paths if (note := rules.hold(path))}
    allowed = [path for path in paths if path not in notes]
    taken = read_all(Job(root, objects.packs, allowed, rules.include, stored), progress)
    taken.held_back.update(notes.values())
    return taken
