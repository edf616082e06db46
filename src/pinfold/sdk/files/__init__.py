"""This package moves files between this machine and a sandbox."""
