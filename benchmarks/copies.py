"""Fills a catalog with copies of the rows that one real sandbox left: so many boots take hours."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.installation import Installation

_MS_BETWEEN_ENDED = 5000
"""So 100,000 span six days, and none is old enough to be collected."""


def multiplied(pinfold: Installation, count: int) -> Installation:
    """Restart the server with `count` of its one stopped sandbox, and of all that belongs to it."""
    control_server(pinfold.home, "stop")
    with closing(sqlite3.connect(pinfold.home / "catalog/catalog.db")) as catalog, catalog:
        for table in ("sandboxes", "sessions", "commands", "snapshots"):
            _multiply(catalog, table, count)
    control_server(pinfold.home, "start")
    return Installation(pinfold.home)


def _multiply(catalog: sqlite3.Connection, table: str, count: int) -> None:
    def copied(column: str) -> str:
        if column.endswith(("id", "sandbox_name")) or column == "name":
            return f"{column} || printf('%06d', n)"
        if column.endswith("_at"):
            return f"{column} - ({count} - n) * {_MS_BETWEEN_ENDED}"
        return f'"{column}"'

    columns = [row[1] for row in catalog.execute(f"PRAGMA table_info({table})")]
    catalog.execute(
        "WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies LIMIT ?) "
        f"INSERT INTO {table} SELECT {', '.join(map(copied, columns))} FROM {table}, copies",
        [count - 1],
    )


def control_server(home: Path, verb: str) -> None:
    argv = [sys.executable, "-m", "pinfold", "server", verb]
    env = {**os.environ, "PINFOLD_HOME": str(home)}
    subprocess.run(argv, env=env, stdout=subprocess.DEVNULL, check=True)
