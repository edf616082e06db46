"""The `drive` commands manage the files that outlive sandboxes."""

from typing import Annotated, NamedTuple

from pinfold.cli.commands.storage.drive_files import cp, files, find_version
from pinfold.cli.connect import connect
from pinfold.cli.options import archives, known
from pinfold.cli.options.common import AsJson, Prefix, Quiet, Yes
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import (
    ago,
    counted,
    notify,
    print_json,
    print_names,
    print_record,
    print_records,
    printable,
    span,
    until,
)
from pinfold.cli.output.outcome import UsageError, for_each
from pinfold.cli.output.questions import confirm
from pinfold.model.units import format_size
from pinfold.sdk.storage.drives import Drive, DriveInfo, DriveVersion
from pinfold.sdk.values import expiration_ms, size_in_bytes

DriveName = Annotated[str, argument("DRIVE", "The name of the drive.", known.drives)]
NewName = Annotated[str, argument("NAME", "What to call the new drive.")]
Versioned = Annotated[
    str, argument("DRIVE[@VERSION]", "The drive, by default as it is now.", known.drives)
]


class DriveFlags(NamedTuple):
    """These flags set a drive's limits."""

    max_size: Annotated[str | None, option("--max-size SIZE", "Limit its size, as in 10G.")] = None
    keep_versions: Annotated[
        int | None, option("--keep-versions N", "Delete all but its newest N versions.")
    ] = None
    idle_expiration: Annotated[
        str | None,
        option(
            "--idle-expiration DURATION|never",
            "Delete the drive once it has gone unused for this long. At first, that is never.",
        ),
    ] = None


def create(name: NewName, flags: DriveFlags, as_json: AsJson = False) -> None:
    """Create a drive and print its name. One that exists is left as it is.

    Use it as: pinfold run --mount NAME:/data -- COMMAND
    """
    info = Drive.get_or_create(name, client=connect(), **flags._asdict()).info
    asked = {
        "maxSizeBytes": flags.max_size and size_in_bytes(flags.max_size),
        "keepVersions": flags.keep_versions,
        "idleExpiration": expiration_ms(flags.idle_expiration, "--idle-expiration"),
    }
    if any(value not in (None, info.raw[key]) for key, value in asked.items()):
        notify(f"The drive {name} exists, with other settings. `pinfold drive set` changes them.")
    print_record(info, info.name, as_json)


def ls(prefix: Prefix = None, quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List drives."""
    found = (drive.info for drive in Drive.list(prefix=prefix, client=connect()))
    if quiet and not as_json:
        print_names(info.name for info in found)
    else:
        headings = ("NAME", "VERSION", "SIZE", "LIMIT", "WRITER", "READERS", "USED", "EXPIRES IN")
        print_records(found, headings, _row, as_json)


def _row(info: DriveInfo) -> tuple[str, ...]:
    idle = info.idle_expiration
    return (
        info.name,
        str(info.version),
        format_size(info.size),
        format_size(info.max_size),
        info.holder or "-",
        str(info.readers),
        ago(info.last_used_at),
        until(info.last_used_at + idle) if idle and not (info.holder or info.readers) else "-",
    )


def show(name: DriveName, as_json: AsJson = False) -> None:
    """Print a drive's state and settings."""
    _describe(Drive.get(name, client=connect()).info, as_json)


def set_(name: DriveName, flags: DriveFlags, as_json: AsJson = False) -> None:
    """Change a drive's settings."""
    if flags == DriveFlags():
        raise UsageError("Give --max-size, --keep-versions or --idle-expiration.")
    _describe(Drive.get(name, client=connect()).update(**flags._asdict()), as_json)


def _describe(info: DriveInfo, as_json: bool) -> None:
    if as_json:
        print_json(info.raw)
        return
    idle = info.idle_expiration
    for label, value in {
        "Name": info.name,
        "Version": info.version or "none until its first writer ends",
        "Size": f"{format_size(info.size)} of {format_size(info.max_size)}",
        "Writer": info.holder or "none",
        "Readers": info.readers,
        "Keeps": counted(info.keep_versions, "version"),
        "Expires": f"once unused for {span(idle)}" if idle else "never",
        "Created": ago(info.created_at),
        "Used": ago(info.last_used_at),
    }.items():
        print(f"{label:9}{printable(str(value))}")


def rm(
    names: Annotated[list[str], argument("DRIVE", "The drives to delete.", known.drives)],
    yes: Yes = False,
    force: Annotated[bool, option("--force -f", "Ignore drives that do not exist.")] = False,
) -> int:
    """Delete drives that no sandbox needs, with all their versions. On a terminal, it asks."""
    client = connect()

    def delete(name: str) -> None:
        drive = Drive.get(name, client=client)
        if not yes:
            size = format_size(drive.info.size)
            confirm(f"Delete the drive {drive.name} ({size}) and all its versions, for good?")
        drive.delete()

    return for_each(names, delete, missing_ok=force)


def fork(source: Versioned, name: NewName, as_json: AsJson = False) -> None:
    """Make a new drive from a version of another."""
    drive, version = find_version(source)
    print_record(drive.fork(name, version=version).info, name, as_json)


def versions(name: DriveName, as_json: AsJson = False) -> None:
    """List a drive's versions, newest first."""
    found = Drive.get(name, client=connect()).versions()
    print_records(found, ("VERSION", "SIZE", "CREATED", "ORIGIN"), _version_row, as_json)


def _version_row(each: DriveVersion) -> tuple[str, ...]:
    lead = {"session": "sandbox", "restore": "restore of version", "fork": "fork of"}
    origin = f"{lead.get(each.origin, each.origin)} {each.source or ''}"
    return str(each.version), format_size(each.size), ago(each.created_at), origin


def diff(
    name: Versioned,
    base: Annotated[
        int | None,
        option("--base VERSION", "Compare with this version, not the one before. 0 is empty."),
    ] = None,
    limit: Annotated[
        int | None, option("--limit N", "List this many paths: 10000 by default, 100000 at most.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the paths that a version added, changed and removed."""
    drive, version = find_version(name)
    found = drive.diff(base=base, version=version, limit=limit)
    if as_json:
        print_json(found.raw)
        return
    for each in found.changes:
        print(f"{each.kind:9}{printable(each.path)}")
    if found.truncated:
        notify(f"There are more changes than these {len(found.changes):,}. See --limit.")


def restore(
    name: Annotated[str, argument("DRIVE@VERSION", "The version, such as cache@3.", known.drives)],
    as_json: AsJson = False,
) -> None:
    """Make an earlier version the latest, as a new version."""
    drive, version = find_version(name)
    if version is None:
        raise UsageError(f"Name a version, as in {name}@1. `pinfold drive versions` lists them.")
    info = drive.restore(version)
    line = f"{info.name} is now at version {info.version}, a copy of version {version}."
    print_record(info, line, as_json)


def export(name: Versioned, file: archives.Destination = "-") -> None:
    """Write a version of a drive to an archive, by default on stdout."""
    destination = archives.destination(file)
    drive, version = find_version(name)
    drive.export(destination, version=version)
    if drive.info.holder and version is None:
        notify(f"The archive lacks what the sandbox {drive.info.holder} has yet to commit.")


def import_(file: archives.Source, name: NewName, as_json: AsJson = False) -> None:
    """Make a new drive from an archive."""
    drive = Drive.import_archive(archives.source(file), name=name, client=connect())
    print_record(drive.info, drive.name, as_json)


drive = Group(
    "Manage drives, which hold files that outlive sandboxes.",
    *(create, ls, show, set_, rm, files, cp, fork, versions, diff, restore, export, import_),
)
