"""Declares the arguments and flags that several commands share, and parses their values."""
