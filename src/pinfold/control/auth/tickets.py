"""A ticket replaces a token on the one WebSocket that Vercel's clients open with no header."""

import secrets
from typing import NamedTuple

from pinfold.control.auth.minting import digest_of
from pinfold.model.errors import CapacityError
from pinfold.model.tokens import Caller
from pinfold.model.units import MINUTE_MS, now_ms

LIFETIME_MS = MINUTE_MS
MAX_TICKETS = 1024
"""The most unexpired tickets that one token may have."""


class Ticket(NamedTuple):
    """A ticket lets its caller open terminals in one session, for a minute."""

    caller: Caller
    session_id: str
    expires_at: int


class Tickets:
    """Keeps the current tickets, in memory."""

    def __init__(self) -> None:
        self._by_digest: dict[str, Ticket] = {}

    def issue(self, caller: Caller, session_id: str) -> str:
        now = now_ms()
        self._by_digest = {key: t for key, t in self._by_digest.items() if now < t.expires_at}
        if sum(t.caller.subject == caller.subject for t in self._by_digest.values()) >= MAX_TICKETS:
            raise CapacityError(f"This token has asked for {MAX_TICKETS:,} terminals in a minute.")
        text = secrets.token_hex(32)
        self._by_digest[digest_of(text)] = Ticket(caller, session_id, now + LIFETIME_MS)
        return text

    def find(self, text: str) -> Ticket | None:
        ticket = self._by_digest.get(digest_of(text))
        return ticket if ticket and now_ms() < ticket.expires_at else None
