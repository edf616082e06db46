"""The `pane` commands, which run terminal agents such as Claude Code in sandboxes."""
