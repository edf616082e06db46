"""Keeps the services of sandboxes running. Each run of a service is a command."""
