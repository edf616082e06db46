"""Opening a catalog without a server."""

from pinfold.control.catalog import Catalog
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault


def open_catalog(home, settings=None, **options):
    return Catalog(home / "catalog", Vault(home), settings or Settings(), **options)


def files_holding(text, directory):
    """Search as someone would who had a copy of the files."""
    found = (p for p in directory.rglob("*") if p.is_file() and text.encode() in p.read_bytes())
    return sorted(str(path.relative_to(directory)) for path in found)
