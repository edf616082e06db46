"""What the server tells of itself: events, warnings, the audit log and its health."""
