"""Bringing a catalog of any earlier release up to date."""

from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from pinfold.model.errors import UnavailableError


def migrate(connection: sa.Connection, path: Path) -> None:
    config = Config(attributes={"connection": connection})
    scripts = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    known = [each.revision for each in ScriptDirectory.from_config(config).walk_revisions()]
    current = MigrationContext.configure(connection).get_current_revision()
    if current and current not in known:
        raise UnavailableError(
            f"The catalog {path} has format {current}, and this Pinfold knows only up to "
            f"{known[0]}. Upgrade Pinfold."
        )
    if current != known[0]:
        command.upgrade(config, "head")
