"""This package starts commands, feeds them and reads their output."""
