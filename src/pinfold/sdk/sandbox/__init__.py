"""This package has the sandbox class and its options."""
