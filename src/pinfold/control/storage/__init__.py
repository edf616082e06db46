"""This package names, mounts, exports and deletes drives, snapshots and images."""
