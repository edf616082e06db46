"""What isolates a session."""
