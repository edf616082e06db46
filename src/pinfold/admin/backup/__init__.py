"""Saves a whole home as one stream, and makes a home from such a stream."""
