"""Handles the FILE argument of `export` and `import`, where - means stdout or stdin."""

import sys
from typing import Annotated

from pinfold.cli.options.declare import argument
from pinfold.cli.output.outcome import UsageError
from pinfold.sdk.storage.archives import Archive

Destination = Annotated[str, argument("FILE", "The archive to write, or - for stdout.")]
Source = Annotated[str, argument("FILE", "The archive to read, or - for stdin.")]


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
