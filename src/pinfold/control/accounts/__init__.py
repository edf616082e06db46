"""A sandbox's users and groups live in its own files, so they go wherever those do."""
