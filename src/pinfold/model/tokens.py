"""Describes who is calling, and the catalog's record of a token. Times are epoch milliseconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

DEFAULT_PROJECT = "default"
PROJECT_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_./-]{0,127}"
PROJECT_ADVICE = "use 1 to 128 letters, digits and _ . / -, starting with a letter or digit"

TokenForm = Literal["opaque", "jwt", "login"]
"""The forms of a token. A "login" lets a browser act as its parent token for some hours."""


class SandboxRef(NamedTuple):
    """Names one sandbox. The id tells it from a later one of the same name."""

    id: str
    name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """A caller is whoever sent a request, with the rights that their token gives them."""

    project: str
    subject: str
    expires_at: int
    token_id: str | None = None
    """The id of the caller's token, or None for an OIDC token, of which there is no record."""
    operator: bool = False
    """Whether it may act on the machine as a whole: build images, make tokens for any project."""
    sandbox: SandboxRef | None = None
    """The only sandbox that the caller may reach, or None for no such limit."""
    user: str | None = None
    """The only user of `sandbox` that the caller may act as."""
    read_only: bool = False
    is_login: bool = False
    exchange_ms: int = 0
    """The longest lifetime of tokens that the caller makes, which may outlast its own."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Token:
    """This is the catalog's record of a token."""

    id: str
    digest: str
    """The hash of the token's text, which is not kept."""
    form: TokenForm
    name: str | None
    project: str
    sandbox_id: str | None
    sandbox_name: str | None
    user: str | None
    operator: bool
    read_only: bool
    parent_id: str | None
    created_by: str
    created_at: int
    expires_at: int

    def caller(self) -> Caller:
        bound = SandboxRef(self.sandbox_id, self.sandbox_name or "") if self.sandbox_id else None
        return Caller(
            project=self.project,
            subject=self.id,
            expires_at=self.expires_at,
            token_id=self.id,
            operator=self.operator,
            sandbox=bound,
            user=self.user,
            read_only=self.read_only,
            is_login=self.form == "login",
        )
