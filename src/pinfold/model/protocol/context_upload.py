"""Names the PAX records of the tar in which a client sends the changes to a build's context."""

STAMP = b"PINFOLD.stamp"
"""Holds the stamp that the server is to keep with an entry."""
REMOVED = b"PINFOLD.removed"
"""Marks an empty entry whose path is to be deleted, with all below it."""
