"""The commands that choose a server, and give people and programs access to it."""
