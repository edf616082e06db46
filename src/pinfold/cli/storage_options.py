"""The options that say where a new sandbox's files come from, and what becomes of them."""

import re
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.completion import known
from pinfold.cli.outcome import UsageError
from pinfold.sdk.sandbox.options import SnapshotCount
from pinfold.sdk.storage.mounts import Mount

_MOUNT = (
    r"(?P<drive>[^:@/]+)(?:@(?P<version>[0-9]{1,10}))?:(?P<path>/[^:]*)"
    r"(?::(?:(?P<mode>ro|rw|discard)|keep=(?P<keep>[^:]+)))?"
)


def expiration(text: str) -> str:
    return text if text == "never" else options.duration(text)


def _count(text: str) -> str:
    if not re.fullmatch("all|[0-9]{1,9}", text):
        raise typer.BadParameter("Give a number, or all.")
    return text


Mounts = Annotated[
    list[str] | None,
    typer.Option(
        "--mount",
        metavar="DRIVE:/PATH",
        help="Mount a drive, or an earlier DRIVE@VERSION. End it with :ro to read only, :discard "
        "to commit nothing, or :keep=a,b to commit only those paths. Repeatable.",
        autocompletion=known.mounts,
    ),
]
Wait = Annotated[
    str | None,
    typer.Option(
        "--wait",
        metavar="DURATION",
        parser=options.duration,
        help="Wait up to a time such as 5m for a drive that another sandbox holds.",
    ),
]
Disk = Annotated[
    str | None,
    typer.Option(
        "--disk", metavar="SIZE", parser=options.size, help="Limit on its own files, such as 10G."
    ),
]
FromSnapshot = Annotated[
    str | None,
    typer.Option(
        "--from-snapshot", metavar="ID", help="Start from these files, and their network policy."
    ),
]
KeepSnapshots = Annotated[
    str | None,
    typer.Option(
        "--keep-snapshots",
        metavar="N|all",
        parser=_count,
        help="Delete all but its newest N snapshots, even those that you took.",
    ),
]
SnapshotExpiration = Annotated[
    str | None,
    typer.Option(
        "--snapshot-expiration",
        metavar="DURATION|never",
        parser=expiration,
        help="Delete its snapshots once unused for a time such as 7d.",
    ),
]


def parse_count(text: str | None) -> SnapshotCount | None:
    if text is None:
        return None
    return "all" if text == "all" else int(text)


def parse_mounts(specs: list[str] | None) -> dict[str, Mount] | None:
    mounts = {}
    for spec in specs or ():
        if not (match := re.fullmatch(_MOUNT, spec)):
            raise UsageError(
                f"--mount {spec!r} must look like DRIVE[@VERSION]:/PATH[:ro|:discard|:keep=a,b]. "
                "To bring in local files, use `pinfold cp`."
            )
        if match["path"] in mounts:
            raise UsageError(f"--mount names the path {match['path']} twice.")
        mounts[match["path"]] = Mount(
            match["drive"],
            read_only=match["mode"] == "ro",
            version=int(match["version"]) if match["version"] else None,
            discard=match["mode"] == "discard",
            keep=match["keep"].split(",") if match["keep"] else None,
        )
    return mounts or None
