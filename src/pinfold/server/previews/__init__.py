"""Previews serve the ports that sandboxes expose, each on an origin of its own."""
