"""Terminals that outlive their clients."""
