"""This package decides which tool calls wait for a person, or are denied.

It catches accidents only: the sandbox is the security boundary.
"""
