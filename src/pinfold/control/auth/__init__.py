"""This package creates, verifies and revokes tokens."""
