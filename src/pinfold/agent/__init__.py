"""A coding agent whose loop, keys and history stay outside the sandbox."""
