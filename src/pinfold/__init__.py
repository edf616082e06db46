"""Self-hosted sandboxes for coding agents."""
