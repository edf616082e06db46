"""The `pane` commands run terminal agents, such as Claude Code, in sandboxes."""
