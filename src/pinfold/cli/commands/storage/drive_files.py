"""The `drive files` and `drive cp` commands reach a drive's files with no sandbox."""

import stat
from typing import Annotated

from pinfold.cli.commands.sandboxes.copy import download, split_remote, upload
from pinfold.cli.commands.sandboxes.shared import when_drives_are_free
from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson, Quiet, Wait
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import ago, notify, print_names, print_records, printable
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import NotFoundError
from pinfold.model.units import format_size
from pinfold.sdk.files.operations import FileInfo, Files
from pinfold.sdk.storage.drives import Drive

_VERSIONED_NAME = r"[A-Za-z0-9_-]+(?:@[^:/]*)?"
_TYPES = {"file": "-", "directory": "d", "symlink": "l"}


def files(
    place: Annotated[
        str,
        argument("DRIVE[@VERSION][:PATH]", "What to list, by default the top.", known.drives),
    ],
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """List a directory of a drive, in its latest version or the one given."""
    name, _, path = place.partition(":")
    found, path = _readable(name), path or "/"
    try:
        entry = found.stat(path)
    except NotFoundError:  # A symlink may lead to what only a sandbox has.
        entry = found.stat(path, follow_symlinks=False)
    entries = found.list(path) if entry.type == "directory" else [entry]
    if quiet and not as_json:
        print_names(printable(each.name) for each in entries)
    else:
        print_records(entries, ("MODE", "OWNER", "SIZE", "MODIFIED", "NAME"), _row, as_json)


def _row(entry: FileInfo) -> tuple[str, ...]:
    ending = f" -> {entry.target}" if entry.target else "/" * (entry.type == "directory")
    return (
        _TYPES.get(entry.type, "?") + stat.filemode(entry.mode)[1:],
        f"{entry.uid}:{entry.gid}",
        format_size(entry.size) if entry.type == "file" else "-",
        ago(entry.modified_at),
        entry.name + ending,
    )


def cp(
    source: Annotated[
        str, argument("SOURCE", "What to copy: a path, DRIVE[@VERSION]:PATH or -.", known.mounts)
    ],
    target: Annotated[
        str, argument("TARGET", "Where to put it: a path, DRIVE:PATH or -.", known.mounts)
    ],
    wait: Wait = None,
    recursive: Annotated[bool, option("-r -R", "This changes nothing.", hidden=True)] = False,
) -> None:
    """Copy a file or a directory onto or off a drive, as `pinfold cp` does for a sandbox.

    A copy onto a drive commits one version, or nothing if it is cut short. It is refused while a
    sandbox has the drive read-write.
    """
    match split_remote(source, _VERSIONED_NAME), split_remote(target, _VERSIONED_NAME):
        case (name, path), None:
            download(_readable(name), path, target)
        case None, (name, path):
            drive, version = find_version(name)
            if version is not None:
                raise UsageError(f"A version never changes. Copy to {drive.name}:PATH instead.")
            if wait and drive.info.holder:
                notify(f"Waiting for the drive {drive.name}, which {drive.info.holder} holds.")
            # The SDK does the waiting, since stdin cannot be read a second time.
            writable = drive.files(wait=wait or 0)
            when_drives_are_free("0s" if wait else None, lambda: upload(writable, source, path))
        case _:
            raise UsageError(
                "Exactly one of SOURCE and TARGET must be DRIVE:PATH. "
                "Start a local path that has a colon with ./"
            )


def find_version(text: str) -> tuple[Drive, int | None]:
    name, at, version = text.partition("@")
    if at and not version.isdecimal():
        raise UsageError(f"{text!r} must look like DRIVE@VERSION, where VERSION is a number.")
    return Drive.get(name, client=connect()), int(version) if at else None


def _readable(name: str) -> Files:
    """Open one version for all of a command's calls, so that no commit can come between them."""
    drive, version = find_version(name)
    if drive.info.holder and version is None:
        notify(f"This lacks what the sandbox {drive.info.holder} has yet to commit.")
    return drive.files(version=drive.info.version or None if version is None else version)
