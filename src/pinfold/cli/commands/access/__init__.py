"""These commands choose a server, and give people and programs access to it."""
