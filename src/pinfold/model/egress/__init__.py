"""These types say what a sandbox may reach: policies, their presets and git's logins."""
