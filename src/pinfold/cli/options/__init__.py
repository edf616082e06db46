"""The arguments and flags that several commands share, and the parsers of their values."""
