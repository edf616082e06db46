"""Provides Tab completion for bash, zsh and fish.

Typer's own is not used: it has zsh evaluate the server's answers, and starts twice in fish.
"""
