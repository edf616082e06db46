"""Runs are stored, resumed and driven here."""
