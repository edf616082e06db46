"""Terminal agents, each in a sandbox of its own with a copy of a repository. See docs/panes.md.

Nothing here prints or asks: `cli/panes` does.
"""
