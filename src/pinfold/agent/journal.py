"""A run's journal is a file with one JSON event to a line, which is only ever appended to.

Names that start with `_`, of event types and of fields, are private to this package.
"""

import json
import mmap
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pinfold.model.errors import PinfoldError

Event = dict[str, Any]


class Journal:
    """The journal reads a run's events from where it last stopped, and appends new ones.

    A last line with no end is not yet an event.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> Iterator[Event]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                event = self._parse(line, self._offset)
                self._offset += len(line)
                yield event

    def append(self, kind: str, fields: Event, *, durable: bool) -> Event:
        """Add an event. The caller must hold the run's lock, and have read to the end."""
        event = {"type": kind, "time": round(time.time(), 3), **fields}
        line = json.dumps(event).encode() + b"\n"
        with self._path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) != self._offset:  # A crash or a full disk tore a line.
                file.truncate(self._offset)
                file.seek(self._offset)
            file.write(line)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        self._offset += len(line)
        return event

    def extend(self, events: Iterable[Event]) -> None:
        """Add another journal's events to a new one. The next durable `append` syncs them."""
        with self._path.open("ab") as file:
            file.writelines(json.dumps(event).encode() + b"\n" for event in events)

    def last(self, *kinds: str) -> Event | None:
        """Return the latest event of any of these kinds, without parsing the others."""
        with self._path.open("rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return None
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                openings = (b'\n{"type": "%s",' % kind.encode() for kind in kinds)
                start = max(data.rfind(each, 0, data.rfind(b"\n")) for each in openings) + 1
                return self._parse(data[start : data.find(b"\n", start)], start) if start else None

    def _parse(self, line: bytes, offset: int) -> Event:
        try:
            event: Event = json.loads(line)
        except ValueError:
            raise PinfoldError(
                f"{self._path} is damaged at byte {offset}. Cut it there to keep the earlier steps."
            ) from None
        return event


def public(event: Event) -> Event | None:
    """Strip an event's private fields, or return None if the whole event is private."""
    if event["type"].startswith("_"):
        return None
    return {name: value for name, value in event.items() if not name.startswith("_")}
