"""A session's log of what it tried. Repeats are folded, and each kind has a shelf of its own."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from pinfold.host.network.settings import Summary
from pinfold.model.network import Connection

Protocol = Literal["dns", "tcp", "tls", "http", "udp"]
Verdict = Literal["allowed", "denied", "blocked", "failed"]

SHELF_ENTRIES = 128
_LONGEST_DETAIL = 500


@dataclass(slots=True, eq=False)
class Entry:
    """Also the meter that the relay and the broker report to."""

    serial: int
    started_at: int
    protocol: Protocol
    host: str | None
    address: str | None
    port: int
    verdict: Verdict | None = None
    rule: str = ""
    detail: str | None = None
    brokered: bool = False
    sent_bytes: int = 0
    received_bytes: int = 0
    count: int = 1

    def sent(self, n: int) -> None:
        self.sent_bytes += n

    def received(self, n: int) -> None:
        self.received_bytes += n

    def note(self, text: str) -> None:
        # It may quote the sandbox, and will be shown on a terminal.
        self.detail = "".join(c if c.isprintable() else "?" for c in text[:_LONGEST_DETAIL])


class Journal:
    def __init__(self) -> None:
        self._serials = itertools.count()
        self._open: set[Entry] = set()
        self._shelves: defaultdict[object, dict[object, Entry]] = defaultdict(dict)
        self._sent_bytes = 0
        self._received_bytes = 0

    def begin(self, protocol: Protocol, host: str | None, address: str | None, port: int) -> Entry:
        """The entry shows once it has a verdict."""
        entry = Entry(next(self._serials), time.time_ns() // 10**6, protocol, host, address, port)
        self._open.add(entry)
        return entry

    def end(self, entry: Entry) -> None:
        self._open.remove(entry)
        self._sent_bytes += entry.sent_bytes
        self._received_bytes += entry.received_bytes
        if not entry.verdict:
            return
        shelf = self._shelves[entry.protocol, entry.verdict]
        key = entry.host, entry.address, entry.port, entry.rule, entry.detail, entry.brokered
        if first := shelf.pop(key, None):
            first.count += 1
            first.sent(entry.sent_bytes)
            first.received(entry.received_bytes)
        shelf[key] = first or entry
        if len(shelf) > SHELF_ENTRIES:
            del shelf[next(iter(shelf))]

    def summary(self) -> Summary:
        ended = (entry for shelf in self._shelves.values() for entry in shelf.values())
        connections = [
            Connection(
                started_at=entry.started_at,
                protocol=entry.protocol,
                host=entry.host,
                address=entry.address,
                port=entry.port,
                verdict=entry.verdict,
                rule=entry.rule,
                detail=entry.detail,
                brokered=entry.brokered,
                sent_bytes=entry.sent_bytes,
                received_bytes=entry.received_bytes,
                open=entry in self._open,
                count=entry.count,
            )
            for entry in sorted([*ended, *self._open], key=lambda entry: entry.serial)
            if entry.verdict
        ]
        return Summary(
            connections,
            self._sent_bytes + sum(entry.sent_bytes for entry in self._open),
            self._received_bytes + sum(entry.received_bytes for entry in self._open),
        )
