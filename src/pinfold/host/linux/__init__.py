"""Wraps the system calls that the standard library lacks, and starts child processes."""
