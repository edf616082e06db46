"""Keeping a restore from bringing back the tokens that were revoked after its backup."""

import contextlib
import sqlite3
from pathlib import Path

from pinfold.admin.backup.contents import SmallFiles
from pinfold.control.catalog import Tables
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.model.units import now_ms

_KEY = "secrets.key"


def tokens_left_in(origin: Path, files: SmallFiles) -> set[str] | None:
    """Return the ids of those that the original home has now, or None if it cannot be asked.

    The key tells the original from some other home at the same path.
    """
    with contextlib.suppress(OSError, sqlite3.Error):
        if (origin / "keys" / _KEY).read_bytes() == files.keys.get(_KEY):
            uri = f"{(origin / 'catalog' / FILE_NAME).absolute().as_uri()}?mode=ro"
            with contextlib.closing(sqlite3.connect(uri, timeout=30, uri=True)) as catalog:
                return {key for (key,) in catalog.execute("SELECT id FROM tokens")}
    return None


def revoke_again(tables: Tables, still_good: set[str] | None) -> list[str]:
    """Remove every other token. Returns what the operator should know."""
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
