"""Runs OpenSSH's server inside a session, once for each connection, whatever the image."""
