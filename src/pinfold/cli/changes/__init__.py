"""Shows the previews, questions and results of uploads and applies, for panes and the agent.

Previews and questions go to stderr, and results to stdout.
"""
