"""The commands for what the server stores: drives, snapshots and images."""
