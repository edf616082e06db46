"""Commands and terminals run in sessions, and their output is kept on disk."""
