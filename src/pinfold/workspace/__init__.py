"""A place for an agent to work, whatever is behind it."""
