"""The operator's token that `pinfold setup` leaves for a user of the machine."""

import pwd
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pinfold.cli.operator.background import start_server, stop_server
from pinfold.control.installation import read_local_token, save_local_token
from pinfold.model.errors import AuthenticationError
from pinfold.sdk.client import Client
from pinfold.sdk.tokens import Tokens

_MARGIN = timedelta(hours=1)
"""Within the life of root's token, which makes it."""


def grant_local_token(home: Path, account: pwd.struct_passwd) -> str:
    """As root. A good one is kept."""
    if not _operator_token(home, 0):
        stop_server(home, signal.SIGTERM)  # A server that starts gives root another.
    if not _operator_token(home, account.pw_uid):
        root = _client(home, 0)
        left = Tokens.current(client=root).expires_at - datetime.now(UTC)
        name = f"setup:{account.pw_name}"
        made = Tokens.create(name, operator=True, jwt=True, expires=left - _MARGIN, client=root)
        save_local_token(home, account.pw_uid, made.secret)
    return read_local_token(home, account.pw_uid)


def _client(home: Path, uid: int) -> Client:
    return Client(url=start_server(home).url, token=read_local_token(home, uid) or "absent")


def _operator_token(home: Path, uid: int) -> bool:
    with suppress(AuthenticationError):
        return Tokens.current(client=_client(home, uid)).operator
    return False
