"""Terminal agents side by side, each in its own sandbox."""
