"""What is kept of a terminal beside its output, so that a restarted server knows it too."""

import dataclasses
import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pinfold.model.errors import UnavailableError
from pinfold.model.execution import TerminalSize

log = logging.getLogger(__name__)

_FORMAT = 1
_NOTES = "terminal"
_CHECKPOINT = "screen"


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
        found = _read(directory / _NOTES)
        return cls(**found[0]) if found else None

    def save(self, directory: Path) -> None:
        _write(directory / _NOTES, dataclasses.asdict(self))


class Checkpoint(NamedTuple):
    """The emulator's state at a cursor."""

    cursor: int
    size: TerminalSize
    state: bytes = b""

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint | None":
        if found := _read(directory / _CHECKPOINT):
            return cls(found[0]["cursor"], TerminalSize(*found[0]["size"]), found[1])
        return None

    def save(self, directory: Path) -> None:
        _write(directory / _CHECKPOINT, {"cursor": self.cursor, "size": self.size}, self.state)


def _read(path: Path) -> tuple[dict[str, Any], bytes] | None:
    try:
        head, _, body = path.read_bytes().partition(b"\n")
        fields = json.loads(head)
    except (FileNotFoundError, ValueError):  # A crash of the machine may leave it empty.
        return None
    if fields.pop("format") > _FORMAT:
        raise UnavailableError("A newer Pinfold started this terminal. Upgrade the server.")
    return fields, body


def _write(path: Path, fields: dict[str, Any], body: bytes = b"") -> None:
    """A full disk must not take a terminal away from whoever is about to free some space."""
    draft = path.with_suffix(".new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(json.dumps({"format": _FORMAT, **fields}).encode() + b"\n" + body)
        draft.replace(path)
    except OSError as error:
        log.warning("a terminal's state was not saved: %s", error)
