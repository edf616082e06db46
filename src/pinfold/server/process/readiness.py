"""This tells local clients, and systemd, that the server takes requests."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from pinfold.model.home import RunningServer, announcement_path


@contextlib.contextmanager
def announced(home: Path, server: RunningServer) -> Iterator[None]:
    path = announcement_path(home)
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(dataclasses.asdict(server)))
    draft.replace(path)
    _notify(f"READY=1\nSTATUS=Serving at {server.url}")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _notify(state: str) -> None:
    """Do as sd_notify(3) does. The variable may be meant for a parent, so failure is ignored."""
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            abstract = address.startswith("@")
            out.sendto(state.encode(), f"\0{address[1:]}" if abstract else address)
