"""These routes manage what is kept on disk: snapshots, drives and images."""
