"""These routes report what the server is doing, has done and has room for."""
