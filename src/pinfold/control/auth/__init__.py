"""Tokens are made, recognised and revoked here."""
