"""Shows a build's steps and their output on stderr."""

import sys

from pinfold.cli.output.display import print_stderr, printable
from pinfold.cli.output.screening import Screener
from pinfold.sdk.builds.records import BuildEvent


class BuildScreen:
    """Writes progress to stderr, with each step on a line of its own."""

    def __init__(self) -> None:
        self._screener = Screener()
        self._is_mid_line = False

    def show(self, event: BuildEvent) -> None:
        if event.kind != "output":
            self.end_line()
            print_stderr(printable(str(event).removesuffix("\n")))
        elif passed := self._screener.feed(event.text.encode(errors="replace")):
            sys.stderr.buffer.write(passed)
            sys.stderr.buffer.flush()
            self._is_mid_line = not passed.endswith(b"\n")

    def end_line(self) -> None:
        if self._is_mid_line:
            print_stderr("")
        self._screener, self._is_mid_line = Screener(), False
