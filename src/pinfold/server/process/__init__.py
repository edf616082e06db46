"""The server's process has its sockets, certificates and log here."""
