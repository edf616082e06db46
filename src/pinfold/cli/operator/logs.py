"""The server's log: where it goes, and `pinfold server logs`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli.operator import background
from pinfold.cli.operator.privilege import become_root
from pinfold.model.home import current_home

_LOG_BYTES = 16 << 20


def start_logging(home: Path, *, to_file: bool) -> None:
    import logging.handlers

    handler: logging.Handler = logging.StreamHandler()
    if to_file:
        handler = logging.handlers.RotatingFileHandler(
            background.log_path(home), maxBytes=_LOG_BYTES, backupCount=3, errors="backslashreplace"
        )
    logging.basicConfig(handlers=[handler], format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("pinfold").setLevel(logging.INFO)


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, help="How many to show.")] = 100,
) -> None:
    """Print the end of the background server's log."""
    home = current_home()
    become_root(home)
    path = background.log_path(home)
    if not path.exists():
        print(f"No background server has run in {home} yet.", file=sys.stderr)
        return
    os.execvp("tail", ["tail", "-n", str(lines), *["-F"] * follow, str(path)])
