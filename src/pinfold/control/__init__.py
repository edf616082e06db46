"""Lifecycles, deadlines, recovery and the catalog."""
