"""Writes the config.toml of a new home."""

import socket
from pathlib import Path

from pinfold.control.settings.loading import settings_path
from pinfold.control.settings.schema import DEFAULT_PORT, FORMAT, Server
from pinfold.model.durable import write_durably
from pinfold.model.home import DEFAULT_HOME

_OTHER_PORTS = range(7467, 32768)
"""Below the ephemeral range, so that no outgoing connection takes one while the server is down."""


def write_first_settings(home: Path) -> None:
    """Give a new home a port of its own, which then stays the same across restarts."""
    if not settings_path(home).exists():
        text = (
            "# `pinfold config show` lists every setting. After a change: pinfold server restart\n"
        )
        text += f"format = {FORMAT}\n\n[server]\nport = {_pick_port(home)}\n"
        write_durably(settings_path(home), text.encode(), mode=0o644)


def _pick_port(home: Path) -> int:
    # From the path, so that homes whose servers are stopped just now are unlikely to collide.
    first = int.from_bytes(bytes(home), "big") % len(_OTHER_PORTS)
    for port in [DEFAULT_PORT] * (home == DEFAULT_HOME) + [*_OTHER_PORTS[first:], *_OTHER_PORTS]:
        with socket.socket() as probe:
            try:
                probe.bind((Server().host, port))
            except OSError:
                continue
            return port
    return DEFAULT_PORT
