"""Gets a home's backup from its server or, if none is running, takes it directly."""

import contextlib
import time
from pathlib import Path

from pinfold.admin.backup.create import Sink, UnservedSource, take_backup
from pinfold.admin.backup.format import Manifest
from pinfold.admin.backup.socket import connect, receive_backup
from pinfold.admin.home import require_whole
from pinfold.admin.installation import AlreadyServedError, lock_home, own_mounts
from pinfold.admin.interruption import run_interruptibly
from pinfold.control.catalog.read_snapshot import FILE_NAME
from pinfold.control.settings import load_settings
from pinfold.host.stores import Stores
from pinfold.model.errors import NotFoundError, UnavailableError
from pinfold.model.home import marker_path

_PATIENCE_S = 60
"""How long to wait for a server that is starting or stopping."""


def require_data(home: Path) -> None:
    require_whole(home)
    if not (marker_path(home).exists() and (home / "catalog" / FILE_NAME).exists()):
        raise NotFoundError(f"Pinfold has no data in {home}. Is PINFOLD_HOME set as you meant?")


def fetch_backup(home: Path, sink: Sink) -> Manifest:
    """Write the home's backup to `sink`. Call it as root, before any thread starts."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        if connection := connect(home):
            return run_interruptibly(receive_backup(connection, sink))
        with contextlib.suppress(AlreadyServedError), lock_home(home):
            own_mounts()
            return run_interruptibly(_take_alone(home, sink))
        time.sleep(0.1)
    raise UnavailableError(
        f"Something has been holding {home} for {_PATIENCE_S} s without offering a backup: another "
        "backup, or a server from before an upgrade. Wait for the one, or stop the other."
    )


async def _take_alone(home: Path, sink: Sink) -> Manifest:
    settings = load_settings(home)
    async with Stores.open(
        home, driver="auto", reserve_bytes=settings.storage.reserve, cache=settings.images.cache
    ) as stores:
        return await take_backup(UnservedSource(home, settings, stores), sink)
