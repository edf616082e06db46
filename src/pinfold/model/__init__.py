"""This package has the shared data, validation and errors. It imports only the standard library."""
