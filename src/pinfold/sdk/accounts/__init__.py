"""This package manages a sandbox's users and groups."""
