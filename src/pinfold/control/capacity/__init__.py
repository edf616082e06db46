"""This package decides whether there is room for a session, and boots some in advance."""
