"""This module runs the server process, from its start to its exit."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import signal
import socket
from collections.abc import Generator
from pathlib import Path

import uvicorn
import uvloop
from starlette.types import ASGIApp

from pinfold.admin.backup.socket import serving_backups
from pinfold.admin.installation import claim_home, ensure_root_token
from pinfold.control.plane import ControlPlane
from pinfold.control.settings import Settings
from pinfold.control.settings.listing import in_use, list_settings
from pinfold.model.home import RunningServer, announcement_path, process_identity
from pinfold.model.io.heap import keep_freed_buffers
from pinfold.model.units import MIB
from pinfold.server.app import create_app
from pinfold.server.previews.listeners import PreviewListeners
from pinfold.server.process.connection import LimitedConnection
from pinfold.server.process.listening import Listener, Listeners, listening

log = logging.getLogger(__name__)

STOP_SANDBOXES_TOO = signal.SIGUSR1
_GRACE_S = 2
"""How long a shutdown waits for requests. The next start recovers any that are cut off."""


def serve(home: Path) -> None:
    """Serve until a signal. Sandboxes keep running, unless the signal is STOP_SANDBOXES_TOO."""
    with (
        claim_home(home) as settings,
        listening(home, settings) as listeners,
        in_use(home, list_settings(settings, os.environ)),
    ):
        uvloop.run(_serve(home, settings, listeners))


class _Uvicorn(uvicorn.Server):
    """Serves the app on one socket that is already bound."""

    def __init__(self, app: ASGIApp, listener: Listener, trusted_proxies: tuple[str, ...]) -> None:
        config = uvicorn.Config(
            app,
            http=LimitedConnection,
            ws="websockets-sansio",
            ws_max_size=MIB,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            server_header=False,
            proxy_headers=bool(trusted_proxies),
            forwarded_allow_ips=list(trusted_proxies),
            timeout_keep_alive=120,
            timeout_graceful_shutdown=_GRACE_S,
        )
        config.load()
        config.ssl = listener.tls
        super().__init__(config)
        self.sockets = [listener.socket]

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """Leave signals to `_serve`. uvicorn would raise one again before control shuts down."""
        yield


async def _serve(home: Path, settings: Settings, listeners: Listeners) -> None:
    async with ControlPlane.open(home, settings) as plane, serving_backups(plane.backup_source):
        await ensure_root_token(home, plane.tokens)
        previews = PreviewListeners(plane, listeners.preview_port, listeners.wildcard)
        app = create_app(plane, previews.url)
        servers = [
            _Uvicorn(app, listener, settings.server.trusted_proxies)
            for listener in (listeners.plain, listeners.secure)
            if listener
        ]
        received = set()

        def stop(number: int) -> None:
            received.add(number)
            for server in servers:
                server.should_exit = True

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, STOP_SANDBOXES_TOO):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        gc.freeze()
        gc.enable()
        keep_freed_buffers()
        pid, url = os.getpid(), listeners.local_url
        log.info("serving %s at %s", home, url)
        if listeners.secure:
            log.info("serving TLS on %s port %d", settings.tls.host, settings.tls.port)
        running = RunningServer(pid, url, process_identity(pid) or "", settings.server.public_url)
        with _announced(home, running):
            async with previews.serving():
                await asyncio.gather(*(server.serve(server.sockets) for server in servers))
            if STOP_SANDBOXES_TOO in received:
                await plane.stop_sessions()
        log.info("stopped, with %d sandboxes still running", len(plane.sessions.live))


@contextlib.contextmanager
def _announced(home: Path, server: RunningServer) -> Generator[None]:
    """Tell local clients, and systemd, that the server takes requests."""
    path = announcement_path(home)
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(server._asdict()))
    draft.replace(path)
    _notify(f"READY=1\nSTATUS=Serving at {server.url}")
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _notify(state: str) -> None:
    """Notify systemd, as sd_notify(3) does. The socket may be a parent's, so failure is ignored."""
    if address := os.environ.pop("NOTIFY_SOCKET", ""):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            abstract = address.startswith("@")
            out.sendto(state.encode(), f"\0{address[1:]}" if abstract else address)
