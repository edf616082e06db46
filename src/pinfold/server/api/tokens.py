"""These routes make, list and revoke tokens, and the dashboard's logins."""

from typing import Annotated, Literal

from starlette.responses import Response

from pinfold.control.auth.minting import Grant
from pinfold.model import tokens
from pinfold.model.errors import ForbiddenError
from pinfold.model.tokens import Caller, SandboxRef, Token, TokenForm
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads, require_project
from pinfold.server.routing.answers import Answer, Pagination, Reader, Shape
from pinfold.server.routing.call import Call, CallContext, Paging
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("tokens")

TOKENS = EXTRAS + "/tokens"
LOGINS = EXTRAS + "/logins"
_RECORDED = ("id", "name", "form", "created_by", "created_at")
"""These fields of `TokenInfo` come from the token's record, which an OIDC token lacks."""
_LABEL = fields.matching(r"[^\x00-\x1f\ud800-\udfff]{1,128}", "use 1 to 128 printable characters")
_PROJECT = fields.matching(tokens.PROJECT_PATTERN, tokens.PROJECT_ADVICE)
_USER = fields.matching(r"[a-z_][a-z0-9_-]{0,31}", "is not a user's name")


class TokenInfo(Shape[Caller]):
    """This describes a token without its secret. An OIDC token has only its scope and expiry."""

    read = Reader[Caller]()
    project: str
    sandbox: str | None = read(lambda c: c.sandbox.name if c.sandbox else None)
    user: str | None
    read_only: bool
    operator: bool
    expires_at: int
    id: str | None
    name: str | None
    form: TokenForm | None
    created_by: str | None
    created_at: int | None


OneToken = Answer("OneToken", token=TokenInfo)
NewToken = Answer("NewToken", token=TokenInfo, secret=str)
Tokens = Answer("Tokens", tokens=list[TokenInfo], pagination=Pagination)
Code = Answer("LoginCode", code=str, expires_at=int)
Revoked = Answer("RevokedTokens", tokens=list[TokenInfo])
SignedOut = Answer("SignedOut")


class GrantBody(fields.Body, extra="forbid"):
    """This describes a token to make. No field is ignored, or a typo would make it too wide."""

    name: Annotated[str, _LABEL] | None = None
    project: Annotated[str, _PROJECT] | None = None
    sandbox: fields.Name | None = None
    user: Annotated[str, _USER] | None = None
    read_only: bool = False
    operator: bool = False
    expiration: fields.Timeout | None = None
    form: Literal["opaque", "jwt"] = "opaque"


@routes.add("POST", TOKENS, acts(Scope.SANDBOX, "token.create", "token.created"), NewToken)
async def create_token(call: Call, body: GrantBody) -> Response:
    """Make a token that allows no more than the caller's. Its `secret` is shown only this once.

    A sandbox's token makes tokens only for its own sandbox, whether or not the body names it.
    """
    if not call.caller.operator:
        require_project(call.caller, body.project, "project")
    project = body.project or call.project
    grant = Grant(
        project=project,
        sandbox=_sandbox(call, project, body.sandbox),
        user=body.user,
        read_only=body.read_only,
        operator=body.operator,
        lifetime_ms=body.expiration,
        name=body.name,
        form=body.form,
    )
    token, secret = await call.plane.tokens.create(call.caller, grant)
    return _uncached(NewToken(token=_present(token), secret=secret))


@routes.add("GET", TOKENS, reads(Scope.SANDBOX), Tokens)
async def list_tokens(call: Call, page: Paging) -> Response:
    """List the tokens within the caller's reach."""
    found = call.plane.tokens.page(call.caller, page)
    return Tokens(tokens=[*map(_present, found.items)], pagination=Pagination.of(found))


@routes.add(
    "DELETE", TOKENS + "/{token_id}", acts(Scope.SANDBOX, "token.revoke", "token.revoked"), Revoked
)
async def revoke_token(call: Call, token_id: str) -> Response:
    """Revoke a token and every token that came from it. The answer lists them all."""
    return Revoked(tokens=[*map(_present, await call.plane.tokens.revoke(call.caller, token_id))])


@routes.add("GET", EXTRAS + "/whoami", reads(Scope.USER), OneToken)
async def whoami(call: Call) -> Response:
    """Describe the token that makes this call."""
    if token := call.plane.tokens.record_of(call.caller):
        return OneToken(token=_present(token))
    return OneToken(token=TokenInfo.of(call.caller, **dict.fromkeys(_RECORDED)))


@routes.add("POST", LOGINS + "/codes", reads(Scope.USER, "login.link"), Code)
async def create_login_code(call: Call) -> Response:
    """Make a code for the link `/ui/#code=CODE`, which signs one browser in to the dashboard."""
    code, expires_at = call.plane.tokens.codes.issue(call.caller)
    return _uncached(Code(code=code, expires_at=expires_at))


@routes.add(
    "POST", LOGINS, reads(Scope.USER, "login.create", "token.created", "token or code"), NewToken
)
async def sign_in(call: Call) -> Response:
    """Make a login for the dashboard. The bearer may be a code or a token, but not a login.

    A login allows only what its token does, so even a read-only token may have one.
    """
    token, secret = await call.plane.tokens.sign_in(call.caller)
    return _uncached(NewToken(token=_present(token), secret=secret))


@routes.add(
    "DELETE", LOGINS + "/current", reads(Scope.USER, "login.end", "token.revoked"), SignedOut
)
async def sign_out(call: Call) -> Response:
    """End the login that makes this call."""
    await call.plane.tokens.sign_out(call.caller)
    return SignedOut()


def _uncached(response: Response) -> Response:
    response.headers["Cache-Control"] = "no-store"
    return response


def _sandbox(call: CallContext, project: str, name: str | None) -> SandboxRef | None:
    if own := call.caller.sandbox:
        if name not in (None, own.name):
            raise ForbiddenError(f"sandbox: this token is for {own.name!r}. Name that, or none.")
        return own
    return SandboxRef(call.plane.sandboxes.get(project, name).id, name) if name else None


def _present(token: Token) -> TokenInfo:
    return TokenInfo.of(token.caller(), **{name: getattr(token, name) for name in _RECORDED})
