"""Terminals that outlive their clients."""

from pinfold.control.terminals.registry import Terminals

__all__ = ["Terminals"]
