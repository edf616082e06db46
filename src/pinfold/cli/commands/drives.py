"""`drive ...`."""

from typing import Annotated

import typer

from pinfold.cli import archives, options, storage_options
from pinfold.cli.batch import confirm, for_each
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.display import (
    ago,
    complain,
    counted,
    print_json,
    print_table,
    printable,
    span,
    until,
)
from pinfold.cli.outcome import UsageError
from pinfold.model.units import format_size
from pinfold.sdk.storage.drive_records import DriveInfo, DriveVersion
from pinfold.sdk.storage.drives import Drive
from pinfold.sdk.values import expiration_ms, size_in_bytes

Name = Annotated[
    str, typer.Argument(metavar="DRIVE", help="The drive.", autocompletion=known.drives)
]
NewName = Annotated[str, typer.Argument(metavar="NAME", help="What to call the new drive.")]
Versioned = Annotated[
    str,
    typer.Argument(
        metavar="DRIVE[@VERSION]",
        help="The drive, by default as it is now.",
        autocompletion=known.drives,
    ),
]
MaxSize = Annotated[
    str | None,
    typer.Option("--max-size", metavar="SIZE", parser=options.size, help="Limit, such as 10G."),
]
KeepVersions = Annotated[
    int | None, typer.Option("--keep-versions", metavar="N", help="Delete all but the newest N.")
]
IdleExpiration = Annotated[
    str | None,
    typer.Option(
        "--idle-expiration",
        metavar="DURATION|never",
        parser=storage_options.expiration,
        help="Delete the drive once unused for a time such as 90d. At first, never.",
    ),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Manage drives: files that outlive sandboxes.", no_args_is_help=True)
    for command in (create, ls, show):
        group.command()(command)
    group.command("set")(change)
    for other in (rm, fork, versions, diff, restore, export):
        group.command()(other)
    group.command("import")(import_archive)
    app.add_typer(group, name="drive")


def create(
    name: NewName,
    max_size: MaxSize = None,
    keep_versions: KeepVersions = None,
    idle_expiration: IdleExpiration = None,
    as_json: options.AsJson = False,
) -> None:
    """Create a drive, unless it exists, and print its name.

    Use it as: pinfold run --mount NAME:/data -- COMMAND
    """
    drive = Drive.get_or_create(
        name,
        max_size=max_size,
        keep_versions=keep_versions,
        idle_expiration=idle_expiration,
        client=connect(),
    )
    asked = {
        "maxSizeBytes": max_size and size_in_bytes(max_size),
        "keepVersions": keep_versions,
        "idleExpiration": expiration_ms(idle_expiration, "--idle-expiration"),
    }
    if any(value not in (None, drive.info.raw[key]) for key, value in asked.items()):
        complain(f"The drive {name} exists, with other settings. `pinfold drive set` changes them.")
    _announce(drive, as_json)


def ls(
    prefix: options.Prefix = None, quiet: options.Quiet = False, as_json: options.AsJson = False
) -> None:
    """List drives."""
    found = (drive.info for drive in Drive.list(prefix=prefix, client=connect()))
    if as_json:
        print_json([info.raw for info in found])
    elif quiet:
        for info in found:
            print(info.name)
    else:
        headings = ("NAME", "VERSION", "SIZE", "LIMIT", "WRITER", "READERS", "USED", "EXPIRES IN")
        print_table(headings, map(_row, found))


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


def show(name: Name, as_json: options.AsJson = False) -> None:
    """Print a drive's state and settings."""
    _describe(Drive.get(name, client=connect()).info, as_json)


def change(
    name: Name,
    max_size: MaxSize = None,
    keep_versions: KeepVersions = None,
    idle_expiration: IdleExpiration = None,
    as_json: options.AsJson = False,
) -> None:
    """Change a drive's settings."""
    if (max_size, keep_versions, idle_expiration) == (None, None, None):
        raise UsageError("Give --max-size, --keep-versions or --idle-expiration.")
    info = Drive.get(name, client=connect()).update(
        max_size=max_size, keep_versions=keep_versions, idle_expiration=idle_expiration
    )
    _describe(info, as_json)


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
    names: Annotated[
        list[str], typer.Argument(metavar="DRIVE", help="The drives.", autocompletion=known.drives)
    ],
    yes: options.Yes = False,
    force: options.Force = False,
) -> int:
    """Delete drives, with all their versions."""
    client = connect()

    def delete(name: str) -> None:
        drive = Drive.get(name, client=client)
        if not yes:
            size = format_size(drive.info.size)
            confirm(f"Delete the drive {drive.name} ({size}) and all its versions, for good?")
        drive.delete()

    return for_each(names, delete, missing_ok=force)


def fork(source: Versioned, name: NewName, as_json: options.AsJson = False) -> None:
    """Make a new drive from a version of another."""
    drive, version = _find_version(source)
    _announce(drive.fork(name, version=version), as_json)


def versions(name: Name, as_json: options.AsJson = False) -> None:
    """List a drive's versions, newest first."""
    found = Drive.get(name, client=connect()).versions()
    if as_json:
        print_json([each.raw for each in found])
    else:
        print_table(("VERSION", "SIZE", "CREATED", "ORIGIN"), map(_version_row, found))


def _version_row(each: DriveVersion) -> tuple[str, ...]:
    lead = {"session": "sandbox", "restore": "restore of version", "fork": "fork of"}
    origin = f"{lead.get(each.origin, each.origin)} {each.source or ''}"
    return str(each.version), format_size(each.size), ago(each.created_at), origin


def diff(
    name: Versioned,
    base: Annotated[
        int | None,
        typer.Option("--base", metavar="VERSION", help="Compare with this one. 0 is empty."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option("--limit", metavar="N", help="10000 paths, or up to 100000.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """List the paths that a version added, changed and removed."""
    drive, version = _find_version(name)
    found = drive.diff(base=base, version=version, limit=limit)
    if as_json:
        print_json(found.raw)
        return
    for each in found.changes:
        print(f"{each.kind:9}{printable(each.path)}")
    if found.truncated:
        complain(f"There are more changes than these {len(found.changes):,}. See --limit.")


def restore(
    name: Annotated[
        str,
        typer.Argument(
            metavar="DRIVE@VERSION", help="Such as cache@3.", autocompletion=known.drives
        ),
    ],
    as_json: options.AsJson = False,
) -> None:
    """Make an earlier version the latest, as a new version."""
    drive, version = _find_version(name)
    if version is None:
        raise UsageError(f"Name a version, as in {name}@1. `pinfold drive versions` lists them.")
    info = drive.restore(version)
    if as_json:
        print_json(info.raw)
    else:
        print(f"{info.name} is now at version {info.version}, a copy of version {version}.")


def export(name: Versioned, file: archives.Destination = "-") -> None:
    """Write a version of a drive to an archive."""
    destination = archives.destination(file)
    drive, version = _find_version(name)
    drive.export(destination, version=version)
    if drive.info.holder and version is None:
        complain(f"The archive lacks what the sandbox {drive.info.holder} has yet to commit.")


def import_archive(file: archives.Source, name: NewName, as_json: options.AsJson = False) -> None:
    """Make a new drive from an archive."""
    _announce(Drive.import_archive(archives.source(file), name=name, client=connect()), as_json)


def _find_version(text: str) -> tuple[Drive, int | None]:
    name, at, version = text.partition("@")
    if at and not version.isdecimal():
        raise UsageError(f"{text!r} must look like DRIVE@VERSION, where VERSION is a number.")
    return Drive.get(name, client=connect()), int(version) if at else None


def _announce(drive: Drive, as_json: bool) -> None:
    if as_json:
        print_json(drive.info.raw)
    else:
        print(drive.name)
