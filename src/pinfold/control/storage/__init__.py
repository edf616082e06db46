"""Drives, snapshots and images are named, mounted, exported and deleted here."""
