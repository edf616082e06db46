"""This package reports the server's usage, warnings and health, and keeps its audit log."""
