"""A terminal is a command with a PTY and a screen, which outlives its clients."""
