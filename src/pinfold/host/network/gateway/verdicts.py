"""The gateway's verdicts are raised as refusals, and kept in each session's connection log."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, fields
from typing import Literal

from pinfold.host.network.settings import Summary
from pinfold.model.egress.policy import Connection


class RefusedError(OSError):
    """A connection or look-up was refused or failed. The sandbox sees the text, never `address`."""

    def __init__(
        self,
        verdict: Literal["denied", "blocked", "failed"],
        rule: str,
        reason: str,
        address: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.verdict = verdict
        self.rule = rule
        self.address = address


ProtocolName = Literal["dns", "tcp", "tls", "http", "udp"]
Verdict = Literal["allowed", "denied", "blocked", "failed"]

KEPT_OF_EACH_KIND = 128
_LONGEST_DETAIL = 500


@dataclass(slots=True, eq=False)
class Attempt:
    """An attempt is a logged connection or look-up. The relay and the broker count its traffic."""

    serial: int
    started_at: int
    protocol: ProtocolName
    host: str | None
    address: str | None
    port: int
    verdict: Verdict | None = None
    rule: str = ""
    detail: str | None = None
    brokered: bool = False
    sent_bytes: int = 0
    received_bytes: int = 0
    open: bool = True
    count: int = 1

    def sent(self, n: int) -> None:
        self.sent_bytes += n

    def received(self, n: int) -> None:
        self.received_bytes += n

    def refuse(self, refusal: RefusedError) -> None:
        self.verdict, self.rule = refusal.verdict, refusal.rule or self.rule
        self.address = refusal.address or self.address
        self.note(str(refusal))

    def note(self, text: str) -> None:
        # It may quote the sandbox, and will be shown on a terminal.
        self.detail = "".join(c if c.isprintable() else "?" for c in text[:_LONGEST_DETAIL])


class ConnectionLog:
    """Records what one session tried to reach, with repeats folded together.

    Each protocol and verdict keeps its own latest attempts, so a flood of one hides no other.
    """

    def __init__(self) -> None:
        self._serials = itertools.count()
        self._open: set[Attempt] = set()
        self._finished: defaultdict[object, dict[object, Attempt]] = defaultdict(dict)
        self._sent_bytes = 0
        self._received_bytes = 0

    def begin(
        self, protocol: ProtocolName, host: str | None, address: str | None, port: int
    ) -> Attempt:
        """Open an attempt, which shows in the summary once it has a verdict."""
        attempt = Attempt(
            next(self._serials), time.time_ns() // 10**6, protocol, host, address, port
        )
        self._open.add(attempt)
        return attempt

    def end(self, attempt: Attempt) -> None:
        self._open.remove(attempt)
        attempt.open = False
        self._sent_bytes += attempt.sent_bytes
        self._received_bytes += attempt.received_bytes
        if not attempt.verdict:
            return
        kept = self._finished[attempt.protocol, attempt.verdict]
        key = (
            attempt.host,
            attempt.address,
            attempt.port,
            attempt.rule,
            attempt.detail,
            attempt.brokered,
        )
        if first := kept.pop(key, None):
            first.count += 1
            first.sent(attempt.sent_bytes)
            first.received(attempt.received_bytes)
        kept[key] = first or attempt
        if len(kept) > KEPT_OF_EACH_KIND:
            del kept[next(iter(kept))]

    def summary(self) -> Summary:
        ended = (attempt for kept in self._finished.values() for attempt in kept.values())
        connections = [
            Connection(**{each.name: getattr(attempt, each.name) for each in fields(Connection)})
            for attempt in sorted([*ended, *self._open], key=lambda attempt: attempt.serial)
            if attempt.verdict
        ]
        return Summary(connections, *self.totals())

    def totals(self) -> tuple[int, int]:
        """Return the bytes that were sent and received, over open connections too."""
        return (
            self._sent_bytes + sum(attempt.sent_bytes for attempt in self._open),
            self._received_bytes + sum(attempt.received_bytes for attempt in self._open),
        )
