"""This package finds what a sandbox has changed, and fetches it."""
