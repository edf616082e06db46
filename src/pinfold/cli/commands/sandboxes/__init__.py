"""These commands create sandboxes and work in them."""
