"""Creates tokens. A new token never has more rights, or a longer life, than its maker may give."""

import hashlib
import secrets
from dataclasses import dataclass

import jwt

from pinfold.model.errors import ForbiddenError, InvalidRequestError
from pinfold.model.records import TEAM, new_id
from pinfold.model.tokens import Caller, SandboxRef, Token, TokenForm
from pinfold.model.units import DAY_MS, SECOND_MS, format_duration, now_ms

DEFAULT_LIFETIME_MS = 30 * DAY_MS
MAX_LIFETIME_MS = 3650 * DAY_MS
_SECRET_BYTES = 32
_JWT_FORMAT = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Grant:
    """A grant says what a new token is to allow."""

    project: str
    sandbox: SandboxRef | None = None
    user: str | None = None
    read_only: bool = False
    operator: bool = False
    lifetime_ms: int | None = None
    name: str | None = None
    form: TokenForm = "opaque"


def digest_of(text: str) -> str:
    """Hash a token for storage. Tokens are too random to guess, so a fast hash is enough."""
    return hashlib.sha256(text.encode()).hexdigest()


def mint(maker: Caller, grant: Grant) -> tuple[Token, str]:
    """Return a new token's record, and the text that only its holder will have."""
    _require_consistent(grant)
    _require_within(maker, grant)
    token_id, now = new_id("tok"), now_ms()
    expires_at = _expiry(maker, grant.lifetime_ms, now)
    # The redirects for Vercel's clients know our tokens by the word "pinfold" in either form.
    if grant.form == "jwt":
        text = _as_jwt(token_id, grant.project, now, expires_at)
    else:
        text = f"pinfold_{secrets.token_hex(_SECRET_BYTES)}"
    token = Token(
        id=token_id,
        digest=digest_of(text),
        form=grant.form,
        name=grant.name,
        project=grant.project,
        sandbox_id=grant.sandbox.id if grant.sandbox else None,
        sandbox_name=grant.sandbox.name if grant.sandbox else None,
        user=grant.user,
        operator=grant.operator,
        read_only=grant.read_only,
        parent_id=maker.token_id,
        created_by=maker.subject,
        created_at=now,
        expires_at=expires_at,
    )
    return token, text


def _require_consistent(grant: Grant) -> None:
    if grant.user and not grant.sandbox:
        raise InvalidRequestError("user: also name the sandbox that the user is in.")
    if (grant.lifetime_ms or 0) > MAX_LIFETIME_MS:
        raise InvalidRequestError(f"expiration: at most {format_duration(MAX_LIFETIME_MS)}.")
    if grant.operator and (grant.sandbox or grant.read_only):
        raise InvalidRequestError("operator: cannot be combined with a sandbox or read-only.")


def _require_within(maker: Caller, grant: Grant) -> None:
    widened = {
        "operator": grant.operator and not maker.operator,
        "project": grant.project != maker.project and not maker.operator,
        "sandbox": maker.sandbox not in (None, grant.sandbox),
        "user": maker.user not in (None, grant.user),
        "readOnly": maker.read_only and not grant.read_only,
    }
    for field, is_wider in widened.items():
        if is_wider:
            raise ForbiddenError(f"{field}: a token cannot make one that allows more than itself.")


def _expiry(maker: Caller, lifetime_ms: int | None, now: int) -> int:
    latest = max(maker.expires_at, now + maker.exchange_ms)
    if lifetime_ms is None:
        return min(now + DEFAULT_LIFETIME_MS, latest)
    if now + lifetime_ms > latest:
        raise ForbiddenError(
            f"expiration: this token can make none that lasts over {format_duration(latest - now)}."
        )
    return now + lifetime_ms


def _as_jwt(token_id: str, project: str, now: int, expires_at: int) -> str:
    """Make a JWT for Vercel's clients, which read its claims. The server trusts only its record.

    The key is thrown away, so the signature is the secret, and nothing stored can forge a token.
    """
    claims = {
        "owner_id": TEAM,
        "project_id": project,
        "sub": token_id,
        "iat": now // SECOND_MS,
        "exp": expires_at // SECOND_MS,
        "pinfold": {"format": _JWT_FORMAT},
    }
    return jwt.encode(claims, secrets.token_bytes(_SECRET_BYTES), "HS256")
