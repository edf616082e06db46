"""A whole home as one stream, and a home made from that. docs/backup.md has the format."""
