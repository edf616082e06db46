"""The commands that create sandboxes and work in them."""
