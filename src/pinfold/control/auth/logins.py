"""A browser gets its token by trading the one-time code in a link for a login."""

import secrets

from pinfold.control.auth.minting import Grant, digest_of
from pinfold.model.errors import CapacityError, ForbiddenError
from pinfold.model.tokens import Caller
from pinfold.model.units import HOUR_MS, MINUTE_MS, SECOND_MS, now_ms

LOGIN_LIFETIME_MS = 12 * HOUR_MS
MAX_LOGINS = 16
"""The most logins per token. One more revokes the oldest, bounding what read-only tokens store."""
CODE_PREFIX = "code_"
CODE_LIFETIME_MS = 5 * MINUTE_MS
MAX_CODES = 64
"""The most unused sign-in codes that one token may have."""


def login_grant(maker: Caller) -> Grant:
    _require_no_login(maker)
    return Grant(
        project=maker.project,
        sandbox=maker.sandbox,
        user=maker.user,
        read_only=maker.read_only,
        operator=maker.operator,
        lifetime_ms=min(LOGIN_LIFETIME_MS, maker.expires_at - now_ms() - SECOND_MS),
        name="dashboard",
        form="login",
    )


class Codes:
    """Keeps the unused sign-in codes, in memory."""

    def __init__(self) -> None:
        self._by_digest: dict[str, tuple[Caller, int]] = {}

    def issue(self, caller: Caller) -> tuple[str, int]:
        """Return a new code, and when it expires."""
        _require_no_login(caller)
        now = now_ms()
        self._by_digest = {key: held for key, held in self._by_digest.items() if now < held[1]}
        holders = [(each.project, each.subject) for each, _ in self._by_digest.values()]
        if holders.count((caller.project, caller.subject)) >= MAX_CODES:
            raise CapacityError(
                f"This token has {MAX_CODES} unused sign-in links. Use one of them."
            )
        code, expires_at = CODE_PREFIX + secrets.token_hex(24), now + CODE_LIFETIME_MS
        self._by_digest[digest_of(code)] = caller, expires_at
        return code, expires_at

    def spend(self, code: str) -> Caller | None:
        caller, expires_at = self._by_digest.pop(digest_of(code), (None, 0))
        return caller if now_ms() < expires_at else None


def _require_no_login(caller: Caller) -> None:
    if caller.is_login:
        raise ForbiddenError("A login cannot renew itself. Sign in again with `pinfold ui`.")
