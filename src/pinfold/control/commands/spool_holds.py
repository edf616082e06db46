"""A hold keeps a command's output from being deleted until a reader has received it.

A named reader confirms how much it has received, so its hold also covers bytes that were sent
and lost. The name lets it reclaim the hold after a disconnect or a restart of the server.
So named holds are saved in a note: a small file beside the output. Terminals use notes too.
"""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

RECONNECT_GRACE_S = 60
"""How long a named reader that knows it was cut off has to return. Our clients retry for 30 s."""
STALLED_GRACE_S = 3600
"""How long a stalled reader has to return, since it notices a disconnect only when it reads."""
UNNAMED_GRACE_S = 10
MAX_ABSENT = 64
_FORMAT = 1
NOTE = "readers"
_SAVED_AFTER_S = 0.25
"""Holds are saved only after this long, since most commands are over by then."""


@dataclass(slots=True, eq=False)
class Hold:
    """A hold is one reader's claim on a command's output, which keeps the output from deletion."""

    cursor: float
    """The start of the output that is wanted, or infinity if the reader waits only for the exit."""
    patience_s: float
    """How long the command waits for the reader, counted from its last read."""
    name: str | None = None
    keeps_alive: bool = False
    active_at: float = 0
    expires_at: float = math.inf
    """The time at which an absent reader's hold ends, or infinity while the reader is connected."""
    unaware: bool = False
    """If set, the reader may not know that its connection has ended."""
    pressed: bool = False
    """If set, the command is waiting for this hold, so the reader should move it if it can."""

    @property
    def absent(self) -> bool:
        return self.expires_at < math.inf


class Holds:
    """Keeps the holds on one spool, including those of readers that may come back."""

    def __init__(self, directory: Path, on_change: Callable[[], None]) -> None:
        self._directory: Path | None = directory
        self._on_change = on_change
        self._holds: list[Hold] = []
        self._saved: list[tuple[str, float | None, bool]] = []
        self._saving: asyncio.TimerHandle | None = None
        self._awaited_at = -math.inf

    def __bool__(self) -> bool:
        return bool(self._current())

    def restore(self, server_started_at: float) -> None:
        """Restore the holds that an earlier server saved, since their readers may come back."""
        assert self._directory
        note = read_note(self._directory / NOTE)
        self._saved = [tuple(each) for each in note[0]["readers"]] if note else []
        for name, patience_s, keeps_alive in self._saved:
            # A client that only awaits the exit never stalls, so it reconnects at once or never.
            grace_s = RECONNECT_GRACE_S if patience_s == 0 else STALLED_GRACE_S
            patience_s = math.inf if patience_s is None else patience_s
            hold = Hold(0 if patience_s else math.inf, patience_s, name, keeps_alive, unaware=True)
            hold.active_at, hold.expires_at = server_started_at, server_started_at + grace_s
            self._holds.append(hold)

    def expect_unnamed(self) -> None:
        """Hold all output briefly, since an unnamed reader may come back for any part of it."""
        now = time.monotonic()
        self._add_absent(Hold(0, math.inf, active_at=now, expires_at=now + UNNAMED_GRACE_S))

    def add(self, hold: Hold, *, returning: bool = True) -> Hold:
        """Add a connected reader's hold. If the reader is `returning`, remove its earlier hold."""
        same = (each for each in self._current() if each.name == hold.name)
        if returning and (earlier := next((e for e in same if e.name or e.absent), None)):
            self._holds.remove(earlier)
            if hold.name:
                hold.patience_s = max(hold.patience_s, earlier.patience_s)
        self._holds.append(hold)
        hold.active_at = time.monotonic()
        self._changed()
        return hold

    def move(self, hold: Hold, cursor: float) -> None:
        hold.active_at = time.monotonic()
        if cursor > hold.cursor:
            hold.cursor, hold.pressed = cursor, False
            self._on_change()

    def confirm(self, name: str, cursor: int, *, done: bool) -> None:
        """Advance a named reader's hold to `cursor`, or remove the hold if the reader is `done`."""
        for hold in [each for each in self._current() if each.name == name]:
            if done:
                self.remove(hold)
            else:
                self.move(hold, cursor)

    def remove(self, hold: Hold) -> None:
        if hold in self._holds:
            self._take_out(hold)
            self._changed()

    def leave(self, hold: Hold, *, unaware: bool = False) -> None:
        """Keep a disconnected reader's unread output for a while, so that it can come back."""
        if hold not in self._holds:
            return
        self._take_out(hold)
        if hold.name is None:
            self.expect_unnamed()
            return
        hold.unaware = unaware
        hold.expires_at = time.monotonic() + (STALLED_GRACE_S if unaware else RECONNECT_GRACE_S)
        self._add_absent(hold)
        self._save()

    def block(self, cursor: int) -> bool:
        """Return whether output before `cursor` must stay, though the command has to wait."""
        return any(self._blocks(hold, cursor) for hold in self._current())

    def press(self, cursor: int) -> None:
        """Ask the readers that hold output before `cursor` to advance their holds."""
        for hold in self._current():
            if not hold.pressed and self._blocks(hold, cursor):
                hold.pressed = True
                self._on_change()

    def unawaited_for_s(self) -> float:
        """Return how long ago a client that keeps the session alive last waited."""
        now = time.monotonic()
        for hold in self._current():
            expected_until = hold.active_at + max(hold.patience_s, RECONNECT_GRACE_S)
            if hold.keeps_alive and (not hold.absent or (hold.unaware and now < expected_until)):
                return 0
        return now - self._awaited_at

    def abandon(self) -> None:
        """Stop writing the note, because the directory is about to be deleted."""
        self._directory = None

    def _take_out(self, hold: Hold) -> None:
        self._holds.remove(hold)
        if hold.keeps_alive:
            self._awaited_at = time.monotonic()

    def _blocks(self, hold: Hold, cursor: int) -> bool:
        return hold.cursor < cursor and time.monotonic() < hold.active_at + hold.patience_s

    def _add_absent(self, hold: Hold) -> None:
        self._holds.append(hold)
        if len(absent := [each for each in self._current() if each.absent]) > MAX_ABSENT:
            # The client that started the command goes last.
            self._holds.remove(min(absent, key=lambda e: (bool(e.name), e.patience_s, e.active_at)))
        self._changed()

    def _current(self) -> list[Hold]:
        now = time.monotonic()
        if any(hold.expires_at <= now for hold in self._holds):
            self._holds = [hold for hold in self._holds if hold.expires_at > now]
            self._changed()
        return self._holds

    def _changed(self) -> None:
        self._on_change()
        if not (named := self._named()):
            self._save()
        elif self._saving is None and named != self._saved:
            self._saving = asyncio.get_running_loop().call_later(_SAVED_AFTER_S, self._save)

    def _named(self) -> list[tuple[str, float | None, bool]]:
        return [
            (hold.name, None if math.isinf(hold.patience_s) else hold.patience_s, hold.keeps_alive)
            for hold in self._holds
            if hold.name
        ]

    def _save(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._saving = None
        if self._directory and (named := self._named()) != self._saved:
            self._saved = named
            if named:
                write_note(self._directory / NOTE, {"readers": named})
            else:
                with contextlib.suppress(OSError):
                    (self._directory / NOTE).unlink()


def read_note(path: Path) -> tuple[dict[str, Any], bytes] | None:
    """Return a note's fields and its body, or None if there is no such note."""
    try:
        head, _, body = path.read_bytes().partition(b"\n")
        fields = json.loads(head)
    except (FileNotFoundError, ValueError):  # A crash of the machine may leave it empty.
        return None
    if fields.pop("format") > _FORMAT:
        raise UnavailableError("A newer Pinfold started this command. Upgrade the server.")
    return fields, body


def write_note(path: Path, fields: dict[str, Any], body: bytes = b"") -> None:
    """Replace the note atomically. A failure is logged, not raised.

    Otherwise a full disk would break the very command that is meant to free some space.
    """
    draft = path.with_suffix(".new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(json.dumps({"format": _FORMAT, **fields}).encode() + b"\n" + body)
        draft.replace(path)
    except OSError as error:
        log.warning("%s of %s was not saved: %s", path.name, path.parent.name, error)
