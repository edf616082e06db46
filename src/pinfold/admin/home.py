"""Makes a PINFOLD_HOME. The CLI does so before a first start, so this imports little."""

import os
from pathlib import Path

from pinfold.control.settings import settings_path, write_first_settings
from pinfold.model.errors import UnavailableError
from pinfold.model.home import marker_path


def restoring_path(home: Path) -> Path:
    """Return the directory that exists from the start of a restore until all of it is durable."""
    return home / "restoring"


def require_whole(home: Path) -> None:
    """Raise if a restore into the home has not finished."""
    if restoring_path(home).exists() and marker_path(home).exists():
        raise UnavailableError(
            f"A restore into {home} has not finished. Wait for it or, if it was cut short, run "
            "`pinfold restore` again."
        )


def prepare_home(home: Path) -> None:
    """Make the home if need be, owned by root. Users can read only what locates the server,
    and their own token."""
    if os.geteuid():
        raise UnavailableError("The server needs root. Run this with sudo.")
    require_whole(home)
    home.mkdir(parents=True, exist_ok=True)
    present = {path.name for path in home.iterdir()} - {"lost+found", settings_path(home).name}
    if present and marker_path(home).name not in present:
        raise UnavailableError(
            f"PINFOLD_HOME is {home}, which holds other things. Point it at an empty directory."
        )
    marker_path(home).touch()
    # Whoever could write here could swap the keys, or make root write elsewhere.
    os.chown(home, 0, 0)
    home.chmod(0o755)
    (home / "logs").mkdir(mode=0o700, exist_ok=True)
    write_first_settings(home)
    os.chown(settings_path(home), 0, 0)
