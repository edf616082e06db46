"""The dashboard is a set of static files, which use the public API as any other client does."""
