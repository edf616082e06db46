"""This package calls language models, and fits a thread into their window."""
