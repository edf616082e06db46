"""Sets up, starts, stops and checks the server on this machine, for the commands that need to."""
