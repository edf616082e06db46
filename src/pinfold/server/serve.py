"""The server process, from start to exit."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Generator
from pathlib import Path

import uvicorn
import uvloop

from pinfold.control.installation import claim_home, ensure_root_token
from pinfold.control.plane import ControlPlane
from pinfold.control.settings import Settings, settings_path
from pinfold.model.errors import UnavailableError
from pinfold.model.heap import keep_freed_buffers
from pinfold.model.home import RunningServer, process_identity
from pinfold.model.units import MIB
from pinfold.server.app import create_app
from pinfold.server.connection import LimitedConnection
from pinfold.server.previews.listeners import PreviewListeners
from pinfold.server.readiness import announced

log = logging.getLogger(__name__)

STOP_SANDBOXES_TOO = signal.SIGUSR1
_GRACE_S = 2
"""For requests in flight. What is cut off is mended at the next start, as after a crash."""


def serve(home: Path) -> None:
    """Serve until SIGINT or SIGTERM, which leave sandboxes running, or STOP_SANDBOXES_TOO."""
    with claim_home(home) as settings, contextlib.ExitStack() as stack:
        api, previews = settings.server, settings.previews
        if not api.is_loopback and not api.allow_plain_http:
            raise UnavailableError(
                f"server.host is {api.host}, where tokens would cross the network unencrypted. "
                "Keep it on loopback behind a TLS proxy, or set server.allow_plain_http = true."
            )
        listener = stack.enter_context(_listen(home, "server", api.host, api.port))
        # On addresses of their own, previews can have the API's port, unless that is on them all.
        shares = api.is_loopback and not previews.url
        port = previews.port or listener.getsockname()[1] + (not shares)
        shared = (
            stack.enter_context(_listen(home, "previews", previews.host, port))
            if previews.url
            else None
        )
        uvloop.run(_serve(home, settings, listener, port, shared))


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None]:
        """uvicorn would raise the signal again as it returns, before control has shut down."""
        yield


async def _serve(
    home: Path,
    settings: Settings,
    listener: socket.socket,
    preview_port: int,
    preview_listener: socket.socket | None,
) -> None:
    async with ControlPlane.open(home, settings) as plane:
        await ensure_root_token(home, plane.tokens)
        previews = PreviewListeners(plane, preview_port, preview_listener)
        config = uvicorn.Config(
            create_app(plane, previews.url),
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
            proxy_headers=False,
            timeout_keep_alive=120,
            timeout_graceful_shutdown=_GRACE_S,
        )
        server = _Uvicorn(config)
        received = set()

        def stop(number: int) -> None:
            received.add(number)
            server.should_exit = True

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, STOP_SANDBOXES_TOO):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        gc.freeze()
        gc.enable()
        keep_freed_buffers()
        url = _local_url(listener)
        log.info("serving %s at %s", home, url)
        with announced(home, RunningServer(os.getpid(), url, process_identity(os.getpid()) or "")):
            async with previews.serving():
                await server.serve([listener])
            if STOP_SANDBOXES_TOO in received:
                await plane.stop_sessions()
        log.info("stopped, with %d sandboxes still running", len(plane.sessions.live))


def _listen(home: Path, section: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {host} port {port}: "
            f"{os.strerror(error.errno) if error.errno and error.errno > 0 else error}. "
            f"Change {section}.host or {section}.port in {settings_path(home)}."
        ) from None


def _local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
