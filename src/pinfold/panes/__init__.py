"""Runs terminal agents, each in a pane: a sandbox of its own with a copy of a repository.

Nothing here prints or asks: `cli/commands/panes` does.
"""
