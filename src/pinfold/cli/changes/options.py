"""Declares the flags of the commands that upload, show and apply changes."""

from typing import Annotated, NamedTuple

from pinfold.cli.options.common import AsJson, Exclude, Include
from pinfold.cli.options.declare import argument, option

Paths = Annotated[
    list[str] | None, argument("PATH", "Take only these files or directories into account.")
]
Markers = Annotated[bool, option("--markers", "Write lines that conflict with conflict markers.")]
DryRun = Annotated[bool, option("--dry-run", "Say what would happen, and change nothing.")]
Trust = Annotated[bool, option("--trust", "Agree to all that pinfold.toml asks for, this once.")]
Force = Annotated[bool, option("--force -f", "Delete without asking, even unapplied work.")]
YesUnlessUnapplied = Annotated[
    bool, option("--yes -y", "Do not ask, but keep one that has unapplied work.")
]


class UploadFlags(NamedTuple):
    """These flags say what of a repository to upload, and whether to trust its project file."""

    exclude: Exclude = None
    include: Include = None
    history: Annotated[
        bool,
        option(
            "--history",
            "Upload the git history too, with its tags and the remotes' addresses. It is not "
            "searched for secrets.",
        ),
    ] = False
    trust: Trust = False


class DiffFlags(NamedTuple):
    """These arguments and flags say which changes to show, and how."""

    paths: Paths = None
    stat: Annotated[bool, option("--stat", "Print only a line for each file.")] = False
    color: Annotated[
        bool | None,
        option("--color", "Color the diff. By default, on a terminal only.", opposite="--no-color"),
    ] = None
    as_json: AsJson = False


class ApplyFlags(NamedTuple):
    """These flags say how to apply changes, and what to do about conflicts."""

    branch: Annotated[
        str | None,
        option(
            "--branch NAME", "Put the sandbox's commits on this new branch, and change no file."
        ),
    ] = None
    squash: Annotated[bool, option("--squash", "With --branch, make one commit of them.")] = False
    markers: Markers = False
    overwrite: Annotated[
        list[str] | None, option("--overwrite PATH...", "Let the sandbox's version of a file win.")
    ] = None
    dry_run: DryRun = False
