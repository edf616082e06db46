"""Alembic runs this file to migrate, on a connection and transaction that the caller opened."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
context.run_migrations()
