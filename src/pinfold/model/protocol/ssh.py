"""Defines what the server and its SSH clients agree on."""

OWN_USER = "_default"
"""The login name that stands for the token's own user, which a client cannot know in advance."""
