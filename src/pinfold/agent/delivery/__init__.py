"""Commits and pushes a finished turn's changes, and opens a pull request for them."""
