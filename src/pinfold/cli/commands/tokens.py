"""`token create`, `ls`, `revoke` and `current`."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.batch import for_each
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.display import counted, print_json, print_table, printable, until
from pinfold.sdk.admin.tokens import TokenInfo, Tokens


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Give out access, and take it back.", no_args_is_help=True)
    for command in (create, ls, revoke, current):
        group.command()(command)
    app.add_typer(group, name="token")


def create(
    name: Annotated[
        str | None, typer.Argument(metavar="[LABEL]", help="What `token ls` calls it.")
    ] = None,
    project: Annotated[
        str | None, typer.Option("--project", metavar="NAME", help="If not your own project.")
    ] = None,
    sandbox: Annotated[
        str | None,
        typer.Option(
            "--sandbox",
            metavar="NAME",
            help="Only for this sandbox.",
            autocompletion=known.sandboxes,
        ),
    ] = None,
    user: Annotated[
        str | None,
        typer.Option("--user", "-u", metavar="USER", help="Only as this user of the sandbox."),
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="It can change and run nothing.")
    ] = False,
    operator: Annotated[
        bool, typer.Option("--operator", help="It can make tokens for every project.")
    ] = False,
    expires: Annotated[
        str | None,
        typer.Option(
            "--expires", metavar="DURATION", parser=options.duration, help="If not in 30d."
        ),
    ] = None,
    jwt: Annotated[
        bool, typer.Option("--jwt", help="As a JWT, for VERCEL_OIDC_TOKEN and its like.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Make a token and print it. It cannot be shown again."""
    made = Tokens.create(
        name,
        project=project,
        sandbox=sandbox,
        user=user,
        read_only=read_only,
        operator=operator,
        expires=expires,
        jwt=jwt,
        client=connect(),
    )
    if as_json:
        print_json({**made.info.raw, "secret": made.secret})
    else:
        print(f"Made {made.info.id}: {describe(made.info)}.", file=sys.stderr)
        print(made.secret)


def ls(as_json: options.AsJson = False) -> None:
    """List the tokens that are good now."""
    tokens = Tokens.list(client=connect())
    if as_json:
        print_json([token.raw for token in tokens])
    else:
        _print_tokens(tokens)


def revoke(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="As `token ls` shows them.")],
) -> int:
    """End tokens now, with their open streams and every token that they made."""
    if not all(each.startswith("tok_") for each in ids):
        # Not quoted, or sent in a URL: it may be a token itself.
        raise typer.BadParameter("An id starts with tok_. `pinfold token ls` lists them.")
    client = connect()

    def revoke_one(token_id: str) -> None:
        _, *made = Tokens.revoke(token_id, client=client)
        also = f", and {counted(len(made), 'token')} that came from it" if made else ""
        print(f"Revoked {token_id}{also}.")

    return for_each(ids, revoke_one)


def current(as_json: options.AsJson = False) -> None:
    """Show what your own token allows."""
    token = Tokens.current(client=connect())
    if as_json:
        print_json(token.raw)
    else:
        _print_tokens([token])


def describe(token: TokenInfo) -> str:
    scope = {"project": token.project, "sandbox": token.sandbox, "user": token.user}
    where = ", ".join(f"{kind} {name}" for kind, name in scope.items() if name)
    return printable(f"{_access(token)} access to {where}, for {until(token.expires_at)}")


def _access(token: TokenInfo) -> str:
    return "operator" if token.operator else "read-only" if token.read_only else "full"


def _print_tokens(tokens: Sequence[TokenInfo]) -> None:
    headings = ("ID", "LABEL", "PROJECT", "SANDBOX", "USER", "ACCESS", "EXPIRES IN")
    rows = (
        [
            *(cell or "-" for cell in (each.id, each.name, each.project, each.sandbox, each.user)),
            _access(each),
            until(each.expires_at),
        ]
        for each in tokens
    )
    print_table(headings, rows)
