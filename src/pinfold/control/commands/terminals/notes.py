"""What is kept of a terminal beside its output, so that a restarted server knows it too."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pinfold.control.commands.spool import CHECKPOINT
from pinfold.control.commands.spool_notes import read_note, write_note
from pinfold.model.execution import TerminalSize

_NOTES = "terminal"


@dataclass(slots=True)
class Notes:
    name: str | None = None
    transient: bool = False
    """It is hung up when its client goes."""
    resizes: list[tuple[int, int, int]] = field(default_factory=list)
    """The latest, each as the output's cursor at the time, the columns and the rows."""
    keep_alive_ms: int | None = None
    """The session lasts until this terminal has gone that long without output or a client."""

    @classmethod
    def load(cls, directory: Path) -> "Notes | None":
        found = read_note(directory / _NOTES)
        return cls(**found[0]) if found else None

    def save(self, directory: Path) -> None:
        write_note(directory / _NOTES, dataclasses.asdict(self))


class Checkpoint(NamedTuple):
    """The emulator's state at a cursor."""

    cursor: int
    size: TerminalSize
    state: bytes = b""

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint | None":
        if found := read_note(directory / CHECKPOINT):
            return cls(found[0]["cursor"], TerminalSize(*found[0]["size"]), found[1])
        return None

    def save(self, directory: Path) -> None:
        write_note(directory / CHECKPOINT, {"cursor": self.cursor, "size": self.size}, self.state)
