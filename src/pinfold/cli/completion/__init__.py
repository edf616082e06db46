"""Tab completion. Typer's own has zsh evaluate the server's answers, and starts twice in fish."""
