"""These routes run commands in a session and stream their output."""
