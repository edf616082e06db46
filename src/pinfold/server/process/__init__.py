"""The process that runs the server is set up here: its sockets, certificates and log."""
