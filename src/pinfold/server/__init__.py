"""HTTP routes and authentication."""
