"""This package manages a sandbox's users and groups, which are kept in its own files."""
