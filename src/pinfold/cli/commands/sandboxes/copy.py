"""The `cp` command copies files into and out of a sandbox."""

import os
import posixpath
import re
import sys
from pathlib import Path
from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import open_sandbox
from pinfold.cli.options import known
from pinfold.cli.options.common import AsUser, Sudo
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output import stdio
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.files.operations import Files

_NAMELESS = ("", ".", "..")


def cp(
    source: Annotated[
        str, argument("SOURCE", "What to copy: a path, NAME:PATH or -.", known.sandbox_paths)
    ],
    target: Annotated[
        str, argument("TARGET", "Where to put it: a path, NAME:PATH or -.", known.sandbox_paths)
    ],
    sudo: Sudo = False,
    user: AsUser = None,
    recursive: Annotated[bool, option("-r -R", "This changes nothing.", hidden=True)] = False,
) -> None:
    """Copy a file or a directory into or out of a sandbox.

    As with cp, a copy goes inside a TARGET that is a directory or ends in a slash, and DIR/. means
    what DIR holds. Missing directories are made. A - is stdin or stdout, for the content of one
    file. Copying out has the guards and limits of the SDK's `download`.
    """
    match split_remote(source), split_remote(target):
        case None, (sandbox, path):
            upload(open_sandbox(sandbox, user).files, source, path, sudo)
        case (sandbox, path), None:
            download(open_sandbox(sandbox, user).files, path, target, sudo)
        case _:
            raise InvalidRequestError(
                "Exactly one of SOURCE and TARGET must be NAME:PATH. "
                "Start a local path that has a colon with ./"
            )


def split_remote(argument: str, name_pattern: str = "[A-Za-z0-9_-]+") -> tuple[str, str] | None:
    """Split NAME:PATH into the name and the path, or return None for a local path."""
    match = re.fullmatch(f"(?s)({name_pattern}):(.*)", argument)
    if match is None or os.path.splitdrive(argument)[0]:
        return None
    return match[1], match[2] or "."


def upload(files: Files, source: str, target: str, sudo: bool = False) -> None:
    into = target.endswith("/") or _is_directory(files, target, sudo)
    if source == "-":
        if into:
            raise InvalidRequestError(f"{target} is a directory. Name the file to write.")
        files.write(target, sys.stdin.buffer, sudo=sudo)
        return
    name = os.path.basename(source.rstrip("/" + os.sep))
    if into and name not in _NAMELESS:
        target = posixpath.join(target, name)
    files.upload(source, target, sudo=sudo)


def download(files: Files, source: str, target: str, sudo: bool = False) -> None:
    if target == "-":
        for chunk in files.read_chunks(source, sudo=sudo):
            stdio.write("stdout", chunk)
        return
    destination, name = Path(target), posixpath.basename(source.rstrip("/"))
    if (target.endswith(("/", os.sep)) or destination.is_dir()) and name not in _NAMELESS:
        destination /= name
        # The user did not name this, and an earlier copy may have brought it from a sandbox.
        if destination.is_symlink():
            raise InvalidRequestError(f"{destination} is a symlink. Remove it, or copy elsewhere.")
    files.download(source, destination, sudo=sudo)


def _is_directory(files: Files, path: str, sudo: bool) -> bool:
    try:
        return files.stat(path, sudo=sudo).type == "directory"
    except NotFoundError:
        return False
