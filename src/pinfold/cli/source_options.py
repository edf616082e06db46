"""The options that have a new sandbox fetch a repository or an archive."""

import os
import re
from typing import Annotated

import typer

from pinfold.cli.outcome import UsageError
from pinfold.sdk.sandbox.sources import GitSource, TarballSource

Git = Annotated[
    str | None,
    typer.Option(
        "--git",
        metavar="URL",
        help="Clone it first, with any login in PINFOLD_GIT_PASSWORD and PINFOLD_GIT_USERNAME.",
    ),
]
Revision = Annotated[
    str | None,
    typer.Option("--revision", metavar="REF", help="The branch, tag or commit to clone."),
]
Depth = Annotated[
    int | None, typer.Option("--depth", metavar="N", min=1, help="Clone only the last N commits.")
]
Tarball = Annotated[
    str | None, typer.Option("--tarball", metavar="URL", help="Unpack this archive first.")
]


def parse_source(
    git: str | None, revision: str | None, depth: int | None, tarball: str | None
) -> GitSource | TarballSource | None:
    if git is None:
        if revision is not None or depth is not None:
            raise UsageError("--revision and --depth need --git.")
        return None if tarball is None else TarballSource(tarball)
    if tarball is not None:
        raise UsageError("Give --git or --tarball, not both.")
    if re.match(r"https?://[^/@]*:[^/]*@", git):
        raise UsageError(
            "Other users can read a command line. Move the password from --git to "
            "PINFOLD_GIT_PASSWORD."
        )
    password = os.environ.get("PINFOLD_GIT_PASSWORD", "").strip() or None
    username = password and (os.environ.get("PINFOLD_GIT_USERNAME") or None)
    return GitSource(git, revision=revision, depth=depth, username=username, password=password)
