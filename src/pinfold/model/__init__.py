"""Plain data, validation and errors. Standard library only: every other package imports it."""
