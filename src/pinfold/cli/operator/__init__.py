"""The commands that set up, run and check the server on this machine."""
