"""This package runs git, and keeps contents as git objects."""
