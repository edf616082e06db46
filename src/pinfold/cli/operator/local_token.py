"""Issues the token that `pinfold setup` leaves for an account of this machine. Needs root."""

import hashlib
import pwd
import re
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import jwt

from pinfold.admin.installation import ROOT_TOKEN_NAME, read_local_token, save_local_token
from pinfold.cli.operator.background import start_server, stop_server
from pinfold.model.errors import AuthenticationError, NotFoundError
from pinfold.model.tokens import DEFAULT_PROJECT
from pinfold.sdk.admin.tokens import TokenInfo, Tokens
from pinfold.sdk.transport.client import Client

_MARGIN = timedelta(hours=1)
"""How much sooner an account's token expires than root's, which it may not outlive."""


class Scope(NamedTuple):
    """A scope is the project of a token, and whether the token is an operator's."""

    project: str
    operator: bool = False


OPERATOR = Scope(DEFAULT_PROJECT, operator=True)


def own_project(name: str) -> str:
    """Name an account's own project. A name that must be altered gets a hash, to stay unique."""
    plain = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:64]
    if plain == name:
        return f"user/{name}"
    return f"user/{plain}/{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()[:16]}"


def root_client(home: Path) -> Client:
    """Return a client with root's operator token, starting or restarting the server if need be."""
    if not ((held := _held(home, 0)) and held.operator):
        stop_server(home, signal.SIGTERM)  # A starting server issues root a new token.
    return _client(home, 0)


def grant_local_token(home: Path, account: pwd.struct_passwd, first: Scope = OPERATOR) -> str:
    """Return the account's token, issuing one if need be. A first token gets the scope `first`.

    An account that had a token keeps its scope, or its sandboxes would be out of its reach.
    """
    root = root_client(home)
    if not _held(home, account.pw_uid):
        if earlier := _given_to(account, root):  # Only the file is lost.
            first = _scope_of(earlier[0])
        elif _claimed_project(home, account) == own_project(account.pw_name):
            first = Scope(own_project(account.pw_name))
        _issue(home, account, first, root)
    return read_local_token(home, account.pw_uid)


def confine_local_token(home: Path, account: pwd.struct_passwd, project: str) -> int:
    """Give the account a token of `project`, revoke its others from setup, and count those."""
    root, scope = root_client(home), Scope(project)
    if not ((held := _held(home, account.pw_uid)) and _scope_of(held) == scope):
        _issue(home, account, scope, root)
    revoked = 0
    # Go by the server's records, since the user can change the file.
    for token in _given_to(account, root):
        if token.id and _scope_of(token) != scope:
            with suppress(NotFoundError):
                revoked += len(Tokens.revoke(token.id, client=root))
    return revoked


def local_scope(home: Path, account: pwd.struct_passwd) -> Scope:
    return _scope_of(Tokens.current(client=_client(home, account.pw_uid)))


def _issue(home: Path, account: pwd.struct_passwd, scope: Scope, root: Client) -> None:
    made = Tokens.create(
        _label(account),
        project=scope.project,
        operator=scope.operator,
        jwt=True,
        expires=Tokens.current(client=root).expires_at - datetime.now(UTC) - _MARGIN,
        client=root,
    )
    save_local_token(home, account.pw_uid, made.secret)


def _given_to(account: pwd.struct_passwd, root: Client) -> list[TokenInfo]:
    """List the tokens that setup gave the account, newest first.

    Anyone can give a token the same label, so only those that root's token made count.
    """
    tokens = [*Tokens.list(client=root)]
    roots = {each.id for each in tokens if each.operator and each.name == ROOT_TOKEN_NAME}
    labelled = [each for each in tokens if each.name == _label(account)]
    return [each for each in labelled if each.raw["createdBy"] in roots]


def _claimed_project(home: Path, account: pwd.struct_passwd) -> object:
    """Read the project from a token that is no longer valid. Its user could have forged it."""
    with suppress(jwt.PyJWTError):
        text = read_local_token(home, account.pw_uid)
        return jwt.decode(text, options={"verify_signature": False}).get("project_id")
    return None


def _label(account: pwd.struct_passwd) -> str:
    return f"setup:{account.pw_name}"


def _scope_of(token: TokenInfo) -> Scope:
    return Scope(token.project, token.operator)


def _client(home: Path, uid: int) -> Client:
    return Client(url=start_server(home).url, token=read_local_token(home, uid) or "absent")


def _held(home: Path, uid: int) -> TokenInfo | None:
    """Describe the token in the account's file, or return None if the server refuses it."""
    with suppress(AuthenticationError):
        return Tokens.current(client=_client(home, uid))
    return None
