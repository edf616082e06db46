"""Opening a catalog without a server."""

from pinfold.control.catalog import Catalog
from pinfold.control.settings import Settings
from pinfold.control.vault import Vault


def open_catalog(home, settings=None, **options):
    return Catalog(home / "catalog", Vault(home), settings or Settings(), **options)
