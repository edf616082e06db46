"""This package has all that the CLI prints or asks: tables, notices, questions and exit codes."""
