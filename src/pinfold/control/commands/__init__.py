"""Commands run in sessions, and their output is kept on disk."""
