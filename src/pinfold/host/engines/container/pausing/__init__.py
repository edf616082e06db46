"""This package saves the processes of a pausable container with CRIU, and restores them."""
