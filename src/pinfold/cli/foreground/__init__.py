"""Connects this process's streams, signals and terminal to a program in a sandbox."""
