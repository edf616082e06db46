"""Clients and the server share these conventions, which cost next to nothing to import."""
