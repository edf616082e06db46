"""Sandboxes are created, found, changed, watched and deleted here."""
