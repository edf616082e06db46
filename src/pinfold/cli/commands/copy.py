"""`cp`."""

import os
import posixpath
import re
import sys
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from pinfold.cli import options, stdio
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.endings import mention_ending
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.sdk.files.files import Files
from pinfold.sdk.sandbox.sync import Sandbox

_NAMELESS = ("", ".", "..")


class _Remote(NamedTuple):
    sandbox: str
    path: str


def register(app: typer.Typer) -> None:
    app.command()(cp)


def cp(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A path, NAME:PATH or -.", autocompletion=known.sandbox_paths
        ),
    ],
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="A path, NAME:PATH or -.", autocompletion=known.sandbox_paths
        ),
    ],
    sudo: options.Sudo = False,
    user: options.AsUser = None,
    recursive: Annotated[bool, typer.Option("-r", "-R", hidden=True)] = False,
) -> None:
    """Copy a file or a directory into or out of a sandbox.

    As with cp, a copy goes inside a TARGET that is a directory, and DIR/. means what DIR holds.
    A - is stdin or stdout, for the content of one file.
    """
    match _remote(source), _remote(target):
        case None, _Remote(sandbox, path):
            _upload(_files_of(sandbox, user), source, path, sudo)
        case _Remote(sandbox, path), None:
            _download(_files_of(sandbox, user), path, target, sudo)
        case _:
            raise InvalidRequestError(
                "Exactly one of SOURCE and TARGET must be NAME:PATH. "
                "Start a local path that has a colon with ./"
            )


def _files_of(name: str, user: str | None) -> Files:
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    return (sandbox if user is None else sandbox.as_user(user)).files


def _remote(argument: str) -> _Remote | None:
    match = re.fullmatch(r"(?s)([A-Za-z0-9_-]+):(.*)", argument)
    if match is None or os.path.splitdrive(argument)[0]:
        return None
    return _Remote(match[1], match[2] or ".")


def _upload(files: Files, source: str, target: str, sudo: bool) -> None:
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


def _download(files: Files, source: str, target: str, sudo: bool) -> None:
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
