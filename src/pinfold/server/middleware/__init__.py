"""Every request passes these checks and observers on the way to its route."""
