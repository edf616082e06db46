"""This package does an operator's work on a whole home: making, backing up and removing it."""
