"""Making, listing and revoking tokens."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import ConfigDict
from starlette.responses import Response

from pinfold.control.auth.minting import Grant
from pinfold.model.errors import ForbiddenError
from pinfold.model.tokens import (
    PROJECT_ADVICE,
    PROJECT_PATTERN,
    Caller,
    SandboxRef,
    Token,
    TokenForm,
)
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, CallContext, Paging
from pinfold.server.middleware.access import LOGINS_PATH, require_project
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.routes import EXTRAS

router = APIRouter(tags=["tokens"])

TOKENS = EXTRAS + "/tokens"
_LABEL = fields.matching(r"[^\x00-\x1f\ud800-\udfff]{1,128}", "use 1 to 128 printable characters")
_USER = fields.matching(r"[a-z_][a-z0-9_-]{0,31}", "is not a user's name")


class TokenInfo(fields.Body):
    """An OIDC token has only its scope and its expiry."""

    project: str
    sandbox: str | None = None
    user: str | None = None
    read_only: bool
    operator: bool
    expires_at: int
    id: str | None = None
    name: str | None = None
    form: TokenForm | None = None
    created_by: str | None = None
    created_at: int | None = None


One = described("OneToken", token=TokenInfo)
New = described("NewToken", token=TokenInfo, secret=str)
Many = described("Tokens", tokens=list[TokenInfo], pagination=shapes.Pagination)
Code = described("LoginCode", code=str, expires_at=int)
Revoked = described("RevokedTokens", tokens=list[TokenInfo])


class GrantBody(fields.Body):
    # A misspelt restriction, if ignored, would give a wider token than was meant.
    model_config = ConfigDict(extra="forbid")

    name: Annotated[str, _LABEL] | None = None
    project: Annotated[str, fields.matching(PROJECT_PATTERN, PROJECT_ADVICE)] | None = None
    sandbox: fields.Name | None = None
    user: Annotated[str, _USER] | None = None
    read_only: bool = False
    operator: bool = False
    expiration: fields.Timeout | None = None
    form: Literal["opaque", "jwt"] = "opaque"


@router.post(TOKENS, response_model=New)
async def create_token(call: Call, body: GrantBody) -> Response:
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
    return _secret_answer(token=_present(token), secret=secret)


@router.get(TOKENS, response_model=Many)
async def list_tokens(call: Call, page: Paging) -> Response:
    return answer(**present.page("tokens", call.plane.tokens.page(call.caller, page), _present))


@router.delete(TOKENS + "/{token_id}", response_model=Revoked)
async def revoke_token(call: Call, token_id: str) -> Response:
    return answer(tokens=[*map(_present, await call.plane.tokens.revoke(call.caller, token_id))])


@router.get(EXTRAS + "/whoami", response_model=One)
async def whoami(call: Call) -> Response:
    token = call.plane.tokens.record_of(call.caller)
    return answer(token=_present(token) if token else _scope(call.caller))


@router.post(LOGINS_PATH + "/codes", response_model=Code)
async def create_login_code(call: Call) -> Response:
    code, expires_at = call.plane.tokens.codes.issue(call.caller)
    return _secret_answer(code=code, expiresAt=expires_at)


@router.post(LOGINS_PATH, response_model=New)
async def sign_in(call: Call) -> Response:
    """Takes a code in place of a token, too."""
    token, secret = await call.plane.tokens.sign_in(call.caller)
    return _secret_answer(token=_present(token), secret=secret)


@router.delete(LOGINS_PATH + "/current", response_model=described("SignedOut"))
async def sign_out(call: Call) -> Response:
    await call.plane.tokens.sign_out(call.caller)
    return answer()


def _secret_answer(**members: Any) -> Response:
    response = answer(**members)
    response.headers["Cache-Control"] = "no-store"
    return response


def _sandbox(call: CallContext, project: str, name: str | None) -> SandboxRef | None:
    if own := call.caller.sandbox:
        if name not in (None, own.name):
            raise ForbiddenError(f"sandbox: this token is for {own.name!r}. Name that, or none.")
        return own
    return SandboxRef(call.plane.sandboxes.get(project, name).id, name) if name else None


def _scope(caller: Caller) -> Json:
    return without_absent(
        project=caller.project,
        sandbox=caller.sandbox and caller.sandbox.name,
        user=caller.user,
        readOnly=caller.read_only,
        operator=caller.operator,
        expiresAt=caller.expires_at,
    )


def _present(token: Token) -> Json:
    return without_absent(
        id=token.id,
        name=token.name,
        form=token.form,
        **_scope(token.caller()),
        createdBy=token.created_by,
        createdAt=token.created_at,
    )
