"""This package writes a sandbox's changes to local files or to a branch."""
