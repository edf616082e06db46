"""This package limits and measures sessions with control groups, v2 or hybrid v1."""
