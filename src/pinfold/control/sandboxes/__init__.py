"""This package creates, finds, changes, supervises and deletes sandboxes."""
