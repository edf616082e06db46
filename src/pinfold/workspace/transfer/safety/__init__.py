"""These rules decide which files may leave this machine, and which may be written on it."""
