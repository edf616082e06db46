"""These are the catalog's Alembic revisions. A released one is never edited."""
