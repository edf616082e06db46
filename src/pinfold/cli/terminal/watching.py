"""The output of a command that has no terminal of its own, on its way to ours."""

import os
from typing import TYPE_CHECKING

from pinfold.cli import stdio

if TYPE_CHECKING:
    from pinfold.cli.terminal.screening import Screener


class Watcher:
    """A pipe or a file gets the exact bytes. A terminal gets them screened."""

    def __init__(self, *, clipboard: bool = False) -> None:
        self._screeners = {
            stream: _screener(clipboard)
            for stream, descriptor in (("stdout", 1), ("stderr", 2))
            if os.isatty(descriptor)
        }

    def write(self, stream: str, data: bytes) -> None:
        screener = self._screeners.get(stream)
        stdio.write(stream, screener.feed(data) if screener else data)


def _screener(clipboard: bool) -> "Screener":
    from pinfold.cli.terminal.screening import Screener  # Its patterns are slow to compile.

    return Screener(clipboard=clipboard)
