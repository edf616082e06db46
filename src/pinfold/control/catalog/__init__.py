"""The catalog is the one record of what exists. Whatever it does not name is garbage."""

from pinfold.control.catalog.database import Catalog
from pinfold.control.catalog.tables import Tables, Transaction

__all__ = ["Catalog", "Tables", "Transaction"]
