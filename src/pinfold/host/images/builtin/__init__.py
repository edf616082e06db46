"""Builds the built-in images, from a Debian layer, a Node layer and an account layer."""
