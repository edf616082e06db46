"""Attaches the local terminal to one in a sandbox."""
