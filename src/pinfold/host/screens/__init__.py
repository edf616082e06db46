"""This package works out what a terminal shows from its output, in a confined helper."""
