"""This package decides whether the machine and the project have room for more."""
