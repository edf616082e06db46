"""Claims a PINFOLD_HOME for a server, and keeps the tokens that local users find there."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pinfold.admin.home import prepare_home, require_whole
from pinfold.control.auth.minting import MAX_LIFETIME_MS, Grant
from pinfold.control.auth.tokens import Tokens
from pinfold.control.settings import Settings, load_settings
from pinfold.host.machine import isolate_process
from pinfold.host.prerequisites import require_sandbox_support
from pinfold.model.errors import AuthenticationError, ConflictError, UnavailableError
from pinfold.model.home import token_path
from pinfold.model.io.durable import locked, write_durably
from pinfold.model.tokens import DEFAULT_PROJECT, Caller
from pinfold.model.units import now_ms

LOCK_NAME = "server.lock"
ROOT_TOKEN_NAME = "setup:root"
_MAX_TOKEN_BYTES = 4096


class AlreadyServedError(ConflictError):
    """Another process holds the home's lock."""


def read_local_token(home: Path, uid: int) -> str:
    """Return a user's token, or "" if the file (which that user can change) has no usable one."""
    with contextlib.suppress(FileNotFoundError), token_path(home, uid).open("rb") as file:
        text = file.read(_MAX_TOKEN_BYTES).decode("ascii", "replace").strip()
        return text if text.isascii() and text.isprintable() else ""
    return ""


def save_local_token(home: Path, uid: int, token: str) -> None:
    """Save a token where that user's clients look for it."""
    path = token_path(home, uid)
    path.parent.mkdir(exist_ok=True)
    path.parent.chmod(0o755)
    write_durably(path, f"{token}\n".encode(), owner=uid)


async def ensure_root_token(home: Path, tokens: Tokens) -> None:
    """Create and save an operator token for root, unless root has a valid one."""
    with contextlib.suppress(AuthenticationError):
        await tokens.verify(read_local_token(home, 0))
        return
    server = Caller(
        project=DEFAULT_PROJECT,
        subject="server",
        expires_at=now_ms() + MAX_LIFETIME_MS,
        operator=True,
        exchange_ms=MAX_LIFETIME_MS,
    )
    grant = Grant(
        project=DEFAULT_PROJECT,
        operator=True,
        lifetime_ms=MAX_LIFETIME_MS,
        name=ROOT_TOKEN_NAME,
        form="jwt",
    )
    _, token = await tokens.create(server, grant)
    save_local_token(home, 0, token)


@contextlib.contextmanager
def lock_home(home: Path) -> Iterator[None]:
    """Lock the home during the block. Raise `AlreadyServedError` if another process holds it."""
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(locked(home / LOCK_NAME, wait=False))
        except BlockingIOError:
            raise AlreadyServedError(
                f"Another server is using {home}, or a backup, restore or uninstall is. "
                "See `pinfold server status`."
            ) from None
        yield


def own_mounts() -> None:
    """Enter a private mount namespace. Call it before opening the stores or starting a thread."""
    try:
        isolate_process()
    except PermissionError:
        raise UnavailableError(
            "The server may not make a mount namespace. Run it on the host, or in a "
            "privileged container."
        ) from None


@contextlib.contextmanager
def claim_home(home: Path) -> Iterator[Settings]:
    """Lock the home as its one server, and give its settings. Call it before any thread starts."""
    prepare_home(home)
    with lock_home(home):
        require_whole(home)
        settings = load_settings(home)
        require_sandbox_support()
        own_mounts()
        yield settings
