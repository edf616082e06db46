"""Carries what a build tells its caller: progress, commands' output, and the call for a context."""

import asyncio
import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pinfold.model.units import KIB, MIB

Kind = Literal["step", "cached", "output", "status", "warning"]

_MAX_UNREAD_CHARACTERS = MIB
_LAST_OUTPUT_CHARACTERS = 4 * KIB


@dataclass(frozen=True, slots=True)
class Report:
    """A report is one line for people or, if its kind is "output", some of what a step printed."""

    kind: Kind
    text: str


@dataclass(frozen=True, slots=True)
class ContextWanted:
    """This asks the caller for the changes to its context. See `model/build_context.py`."""

    build_id: str
    patterns: Sequence[str]
    groups: Sequence[str]
    """The digest of each group of the stamps that the server has."""


class Reports:
    """Holds a build's reports until its caller takes them. A slow caller slows the build."""

    def __init__(self) -> None:
        self.last_output = ""
        """The end of what the latest step printed."""
        self._unread: list[Report | ContextWanted] = []
        self._unread_characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_news, self._was_read = asyncio.Event(), asyncio.Event()

    def add(self, report: Report | ContextWanted) -> None:
        self._unread.append(report)
        self.wake()

    def say(self, kind: Kind, text: str) -> None:
        if kind == "step":
            self.last_output = ""
            self._decoder.reset()
        self.add(Report(kind, text))

    async def add_output(self, data: bytes) -> None:
        if text := self._decoder.decode(data):
            self.last_output = (self.last_output + text)[-_LAST_OUTPUT_CHARACTERS:]
            self._unread_characters += len(text)
            self.add(Report("output", text))
        while self._unread_characters > _MAX_UNREAD_CHARACTERS:
            self._was_read.clear()
            await self._was_read.wait()

    def wake(self) -> None:
        self._has_news.set()

    async def wait(self) -> None:
        """Wait until there is a report to take, or `wake` has been called."""
        await self._has_news.wait()

    def take(self) -> list[Report | ContextWanted]:
        taken, self._unread, self._unread_characters = self._unread, [], 0
        self._has_news.clear()
        self._was_read.set()
        return taken
