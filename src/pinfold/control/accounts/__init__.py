"""A sandbox's users and groups. They live in its own files, so they go wherever those do."""
