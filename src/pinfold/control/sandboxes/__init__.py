"""Sandboxes are created, found, changed and deleted here."""
