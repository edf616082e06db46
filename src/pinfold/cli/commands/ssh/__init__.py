"""These commands let OpenSSH's client, and all that is built on it, reach sandboxes."""
