"""Lists each setting with its value and its source, and records those of the running server."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from pinfold.control.settings.loading import settings_path
from pinfold.control.settings.schema import Settings, sections, table_name
from pinfold.control.settings.variables import read_overrides
from pinfold.model.home import find_server
from pinfold.model.io.durable import write_durably

DEFAULT = "default"
FILE = "config.toml"


class ListedSetting(NamedTuple):
    """A listed setting has its value, as people would write it, and where that comes from."""

    value: Any
    source: str
    """Where the value comes from: DEFAULT, FILE, or the name of a variable."""

    @property
    def is_overridden(self) -> bool:
        return self.source not in (DEFAULT, FILE)


Listing = dict[str, ListedSetting]


def list_settings(settings: Settings, environment: Mapping[str, str]) -> Listing:
    """List `settings`, which must have been loaded with `environment`."""
    listing: Listing = {}
    for name in sections():
        section = getattr(settings, name)
        listing |= _entries(name, section)
        for project, own in getattr(section, "projects", {}).items():
            # What a project's table leaves out is the section's, not the default.
            entries = _entries(f"{name}.projects.{table_name(project)}", own)
            listing |= {key: entry for key, entry in entries.items() if entry.source == FILE}
    for index, rule in enumerate(settings.oidc):
        listing |= _entries(f"oidc.{index}", rule)
    for key, override in read_overrides(environment).items():
        listing[key] = listing[key]._replace(source=override.variable)
    return listing


@contextlib.contextmanager
def in_use(home: Path, listing: Listing) -> Iterator[None]:
    """Record the server's settings during the block, for `running_settings` to read."""
    # The record must be no more widely readable than the config.toml that it repeats.
    mode = settings_path(home).stat().st_mode & 0o644
    write_durably(_record_path(home), json.dumps(listing).encode(), mode=mode)
    try:
        yield
    finally:
        _record_path(home).unlink(missing_ok=True)


def running_settings(home: Path) -> Listing | None:
    """Return the settings of the home's running server, or None if there is no such record."""
    with contextlib.suppress(OSError, ValueError):
        if find_server(home):
            record = json.loads(_record_path(home).read_bytes())
            return {key: ListedSetting(*entry) for key, entry in record.items()}
    return None


def _record_path(home: Path) -> Path:
    return home / "server-settings.json"


def _entries(prefix: str, table: BaseModel) -> Listing:
    given = table.model_fields_set
    return {
        f"{prefix}.{name}": ListedSetting(value, FILE if name in given else DEFAULT)
        for name, value in table.model_dump(mode="json", exclude={"projects"}).items()
    }
