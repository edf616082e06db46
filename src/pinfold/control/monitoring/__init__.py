"""The server reports on itself here: usage, warnings, the audit log and its health."""
