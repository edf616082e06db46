"""The `token` commands give out access to the server, and take it back."""

from typing import Annotated, NamedTuple

from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import (
    counted,
    print_json,
    print_records,
    print_stderr,
    print_table,
    printable,
    until,
)
from pinfold.cli.output.outcome import UsageError, for_each
from pinfold.sdk.admin.tokens import TokenInfo, Tokens

_HEADINGS = ("ID", "LABEL", "PROJECT", "SANDBOX", "USER", "ACCESS", "EXPIRES IN")


class TokenFlags(NamedTuple):
    """These flags say what a new token allows, and for how long."""

    project: Annotated[
        str | None, option("--project NAME", "Make it for this project, in place of your own.")
    ] = None
    sandbox: Annotated[
        str | None,
        option("--sandbox NAME", "Limit it to this sandbox.", complete=known.sandboxes),
    ] = None
    user: Annotated[
        str | None, option("--user -u USER", "Let it act only as this user of the sandbox.")
    ] = None
    read_only: Annotated[bool, option("--read-only", "Let it change and run nothing.")] = False
    operator: Annotated[bool, option("--operator", "Let it make tokens for any project.")] = False
    expires: Annotated[
        str | None, option("--expires DURATION", "Let it last this long, in place of 30d.")
    ] = None
    jwt: Annotated[bool, option("--jwt", "Make it a JWT, as VERCEL_OIDC_TOKEN needs.")] = False


def create(
    name: Annotated[str | None, argument("LABEL", "What `pinfold token ls` calls it.")] = None,
    *,
    flags: TokenFlags,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    made = Tokens.create(name, client=connect(), **flags._asdict())
    if as_json:
        print_json({**made.info.raw, "secret": made.secret})
    else:
        print_stderr(f"Made {made.info.id}: {describe(made.info)}.")
        print(made.secret)


def ls(as_json: AsJson = False) -> None:
    """List the tokens that have not expired or been revoked."""
    print_records(Tokens.list(client=connect()), _HEADINGS, _row, as_json)


def revoke(ids: Annotated[list[str], argument("ID", "The ids, from `pinfold token ls`.")]) -> int:
    """Revoke tokens and every token made with them, and close their open streams."""
    if not all(each.startswith("tok_") for each in ids):
        # The argument may be a secret token, so it is neither quoted nor sent in a URL.
        raise UsageError("An id starts with tok_. `pinfold token ls` lists them.")
    client = connect()

    def revoke_one(token_id: str) -> None:
        _, *made = Tokens.revoke(token_id, client=client)
        also = f", and {counted(len(made), 'token')} that came from it" if made else ""
        print(f"Revoked {token_id}{also}.")

    return for_each(ids, revoke_one)


def current(as_json: AsJson = False) -> None:
    """Show what your own token allows."""
    token = Tokens.current(client=connect())
    if as_json:
        print_json(token.raw)
    else:
        print_table(_HEADINGS, [_row(token)])


def describe(token: TokenInfo) -> str:
    scope = {"project": token.project, "sandbox": token.sandbox, "user": token.user}
    where = ", ".join(f"{kind} {name}" for kind, name in scope.items() if name)
    return printable(f"{_access(token)} access to {where}, for {until(token.expires_at)}")


def _access(token: TokenInfo) -> str:
    return "operator" if token.operator else "read-only" if token.read_only else "full"


def _row(token: TokenInfo) -> tuple[object, ...]:
    scope = token.project, token.sandbox, token.user
    return token.id, token.name or None, *scope, _access(token), until(token.expires_at)


token = Group("Give out access, and take it back.", create, ls, revoke, current)
