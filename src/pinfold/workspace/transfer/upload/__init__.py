"""This package sends local files to a sandbox."""
