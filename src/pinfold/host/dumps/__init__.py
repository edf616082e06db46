"""A dump is a session's saved processes: plain only in memory, and encrypted on disk."""
