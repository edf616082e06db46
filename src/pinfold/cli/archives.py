"""The FILE of `export` and `import`."""

import sys
from typing import Annotated

import typer

from pinfold.cli.outcome import UsageError
from pinfold.sdk.storage.archives import Archive

Destination = Annotated[
    str, typer.Argument(metavar="FILE", help="Where to write the archive, or - for stdout.")
]
Source = Annotated[str, typer.Argument(metavar="FILE", help="An exported archive, or - for stdin.")]


def destination(file: str) -> Archive:
    if file != "-":
        return file
    if sys.stdout.isatty():
        raise UsageError("An archive is not for a terminal. Name a FILE, or redirect stdout.")
    return sys.stdout.buffer


def source(file: str) -> Archive:
    if file != "-":
        return file
    if sys.stdin.isatty():
        raise UsageError("An archive cannot come from a terminal. Name a FILE, or pipe one in.")
    return sys.stdin.buffer
