"""Signed tokens. Each home has its own key, so a token is good for one installation."""

import functools
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

import jwt

from pinfold.control.vault import load_key
from pinfold.model.errors import AuthenticationError
from pinfold.model.records import TEAM

DEFAULT_PROJECT = "default"
_ALGORITHM = "HS256"
_FORMAT = 1
_REMEDY = "`pinfold env` prints yours, and `pinfold setup` makes a new one."


@dataclass(frozen=True, slots=True)
class Caller:
    project: str
    subject: str
    operator: bool = False
    """May act on the machine as a whole: build its images, collect its garbage."""
    user: str | None = None
    """The only user, of one sandbox, that it acts as."""


class Tokens:
    def __init__(self, home: Path) -> None:
        self._key = load_key(home, "tokens.key")
        self._decode = functools.lru_cache(maxsize=1024)(self._check_signature)

    def issue(self, caller: Caller, *, lifetime_s: int) -> str:
        now = int(time.time())
        claims = {
            "owner_id": TEAM,
            "project_id": caller.project,
            "sub": caller.subject,
            "iat": now,
            "exp": now + lifetime_s,
            "jti": secrets.token_hex(8),
            "pinfold": {"format": _FORMAT, "operator": caller.operator},
        }
        return jwt.encode(claims, self._key, _ALGORITHM)

    def verify(self, token: str) -> Caller:
        caller, expires = self._decode(token)
        if time.time() >= expires:
            raise AuthenticationError(f"The token has expired. {_REMEDY}")
        return caller

    def _check_signature(self, token: str) -> tuple[Caller, int]:
        try:
            claims = jwt.decode(
                token,
                self._key,
                [_ALGORITHM],
                options={"verify_exp": False, "verify_iat": False, "require": ["exp", "sub"]},
            )
            ours = claims["pinfold"]
            # A later format may carry restrictions that this server would overlook.
            if ours["format"] == _FORMAT:
                return Caller(claims["project_id"], claims["sub"], ours["operator"]), claims["exp"]
        except (jwt.InvalidTokenError, KeyError):
            pass
        raise AuthenticationError(f"The token is not one that this server signed. {_REMEDY}")
