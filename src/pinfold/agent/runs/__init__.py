"""This package stores runs, and drives each in one process at a time."""
