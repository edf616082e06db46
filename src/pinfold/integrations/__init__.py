"""Pinfold for other people's agents."""
