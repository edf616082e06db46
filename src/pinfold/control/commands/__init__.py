"""This package follows the commands that run in sessions, and keeps their output on disk."""
