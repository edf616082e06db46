"""The previews, questions and results of uploads and applies, for panes and the agent alike.

Previews and questions go to stderr, and results to stdout.
"""
