"""Drives, snapshots and images are named, mounted, exported and collected here."""
