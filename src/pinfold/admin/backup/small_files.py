"""Reads a home's settings, keys and tokens for a backup, and writes them in a restore."""

import contextlib
import pwd
import re
import socket
import sqlite3
import tomllib
from pathlib import Path

from pinfold.admin.backup.contents import SmallFiles
from pinfold.admin.installation import read_local_token, save_local_token
from pinfold.control.catalog import Tables
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.settings import Settings, load_settings, settings_path, write_first_settings
from pinfold.model.errors import InvalidRequestError
from pinfold.model.home import marker_path, token_path
from pinfold.model.io.durable import write_durably
from pinfold.model.io.text_files import read_text, read_toml
from pinfold.model.units import now_ms

SET_ASIDE = "config.from-backup.toml"
_NETWORK = "network.json"
_ORIGIN_KEY = "secrets.key"


def read_small_files(home: Path) -> SmallFiles:
    tokens = {}
    for path in token_path(home, 0).parent.glob("[0-9]*"):
        with contextlib.suppress(KeyError, ValueError):
            tokens[pwd.getpwuid(int(path.name)).pw_name] = read_local_token(home, int(path.name))
    return SmallFiles(
        config=_read(settings_path(home)),
        network=_read(home / _NETWORK),
        keys={path.name: path.read_bytes() for path in home.glob("keys/[!.]*")},
        tokens=tokens,
    )


def write_secrets(home: Path, files: SmallFiles) -> list[str]:
    """Write the keys, `network.json` and the tokens, and return notes for the operator."""
    (home / "keys").mkdir(mode=0o700)
    for name, key in files.keys.items():
        write_durably(home / "keys" / name, key)
    if files.network is not None:
        write_durably(home / _NETWORK, files.network)
    notes = []
    for name, token in files.tokens.items():
        try:
            save_local_token(home, pwd.getpwnam(name).pw_uid, token)
        except KeyError:
            notes.append(f"This machine has no account {name}, so its token file was left out.")
    return notes


def write_settings(stage: Path, config: bytes | None, *, home: Path, origin: Path) -> list[str]:
    """Put in `stage` the settings that `home` is to have. Return notes for the operator."""
    if settings_path(home).exists():
        if config is None:
            return []
        write_durably(stage / SET_ASIDE, config, mode=0o644)
        return [f"{settings_path(home)} was kept. The backup's settings are in {SET_ASIDE}."]
    write_first_settings(stage)
    if config is None:
        return []
    free_port = load_settings(stage, {}).server.port
    write_durably(settings_path(stage), config, mode=0o644)
    try:
        port = load_settings(stage, {}).server.port
    except InvalidRequestError as error:
        cause = error.message.replace(f"{stage}/", "")
        raise InvalidRequestError(
            f"The backup's settings cannot be used here. {cause} To restore without them, put a "
            f"config.toml of your own in {home} first; it may be empty."
        ) from None
    # The original's server may be stopped just now, and would find its port taken later.
    if not port or (_is_free(port) and (origin == home or not marker_path(origin).exists())):
        return []
    if (moved := with_port(read_text(str(settings_path(stage))), free_port)) is None:
        return [f"Port {port} is another server's. Change server.port in {settings_path(home)}."]
    write_durably(settings_path(stage), moved.encode(), mode=0o644)
    return [f"Port {port} is another server's, so this home has {free_port}."]


def original_settings(stage: Path) -> Settings:
    """Return the backup's own settings, as `write_settings` left them, for migrating its catalog.

    Only the sections that migration needs are read. Others may name files that this machine lacks.
    """
    path = stage / SET_ASIDE if (stage / SET_ASIDE).exists() else settings_path(stage)
    with contextlib.suppress(FileNotFoundError, InvalidRequestError, ValueError):
        document = read_toml(path)
        sections = document.keys() & {"defaults", "limits", "retention"}
        return Settings.model_validate({name: document[name] for name in sections})
    return Settings()  # No server ran with that file. By the defaults, nothing expires.


def with_port(text: str, port: int) -> str | None:
    """Return a config.toml's text with `server.port` set and its comments kept, or else None."""
    wanted = tomllib.loads(text)
    wanted.setdefault("server", {})["port"] = port
    edits = [(m.span(1), str(port)) for m in re.finditer(r"\bport[ \t]*=[ \t]*([0-9_]+)", text)]
    edits += [(m.span(), f"{m[0]}\nport = {port}") for m in re.finditer(r"\[server\]", text)]
    edits += [((len(text), len(text)), f"\n[server]\nport = {port}\n")]
    for (start, end), replacement in edits:
        with contextlib.suppress(tomllib.TOMLDecodeError):
            if tomllib.loads(edited := text[:start] + replacement + text[end:]) == wanted:
                return edited
    return None


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(("127.0.0.1", port))
        return True
    return False


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def tokens_left_in(origin: Path, files: SmallFiles) -> set[str] | None:
    """Return the ids of the tokens that the original home has now, or None if it is unreadable.

    Comparing `secrets.key` ensures that `origin` is the original, not another home at that path.
    """
    with contextlib.suppress(OSError, sqlite3.Error):
        if (origin / "keys" / _ORIGIN_KEY).read_bytes() == files.keys.get(_ORIGIN_KEY):
            uri = f"{(origin / 'catalog' / FILE_NAME).absolute().as_uri()}?mode=ro"
            with contextlib.closing(sqlite3.connect(uri, timeout=30, uri=True)) as catalog:
                return {key for (key,) in catalog.execute("SELECT id FROM tokens")}
    return None


def revoke_again(tables: Tables, still_good: set[str] | None) -> list[str]:
    """Remove the tokens that were revoked after the backup. Return notes for the operator."""
    tokens = tables.tokens.all(tables.tokens.c.expires_at > now_ms())
    if still_good is None:
        return [
            "The original home is not here to say which tokens were revoked since the backup. "
            "Before you let others reach this server, check `pinfold token ls`."
        ]
    revoked = [token for token in tokens if token.id not in still_good]
    for token in revoked:
        tables.tokens.delete(id=token.id)
    return [f"Tokens revoked since the backup stay revoked: {len(revoked):,}."] if revoked else []
