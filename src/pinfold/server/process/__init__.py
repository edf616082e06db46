"""This package sets up the server's process: its sockets, certificates and log."""
