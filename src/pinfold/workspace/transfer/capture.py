"""Choosing the local files that may leave, and copying them in the same pass."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.model.errors import ConflictError, TooLargeError
from pinfold.workspace.transfer.listing import list_files
from pinfold.workspace.transfer.names import refusal
from pinfold.workspace.transfer.objects import Objects
from pinfold.workspace.transfer.records import SYMLINK, Entry, Note, Progress, portable_mode
from pinfold.workspace.transfer.rules import Rules
from pinfold.workspace.transfer.secrets import SecretFoundError, screened
from pinfold.workspace.transfer.worktree import obstacle, read_file

MAX_FILES = 1_000_000
_PROGRESS_EVERY = 256


@dataclass
class Capture:
    files: dict[str, Entry] = field(default_factory=dict)
    held_back: set[Note] = field(default_factory=set)
    size: int = 0


def capture(
    root: Path,
    rules: Rules,
    objects: Objects,
    progress: Progress,
    *,
    also: Iterable[str] = (),
    stored: Container[str] = (),
) -> Capture:
    """`also` has paths to take even if git ignores them, and `stored` the ids not to copy again."""
    paths = sorted({*list_files(root, objects.directory), *rules.include, *also})
    if len(paths) > MAX_FILES:
        raise TooLargeError(f"{root} has over {MAX_FILES:,} files. Have git ignore some.")
    taken = Capture()
    reachable: dict[str, bool] = {}
    size, screen = 0, True

    def store(length: int, chunks: Iterable[bytes]) -> str:
        nonlocal size
        size = length
        return writer.add(length, screened(chunks) if screen else chunks, unless=stored)

    with objects.writer() as writer:
        for count, path in enumerate(paths):
            if count % _PROGRESS_EVERY == 0:
                progress("read", count, len(paths))
            if note := rules.hold(path):
                taken.held_back.add(note)
                continue
            directory = path.rpartition("/")[0]
            screen = path not in rules.include
            try:
                if directory not in reachable:
                    reachable[directory] = obstacle(root, path) is None
                entry = read_file(f"{root}/{path}", store) if reachable[directory] else None
            except SecretFoundError as found:
                taken.held_back.add(Note(path, str(found)))
            except PermissionError:
                taken.held_back.add(Note(path, "you may not read it"))
            except ConflictError:
                taken.held_back.add(Note(path, "it keeps changing while it is read"))
            else:
                if entry and entry.mode == SYMLINK and (reason := refusal(path, symlink=True)):
                    taken.held_back.add(Note(path, reason))
                elif entry:
                    taken.files[path] = Entry(portable_mode(entry.mode), entry.oid)
                    taken.size += size
    progress("read", len(paths), len(paths))
    return taken
