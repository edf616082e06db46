"""Terminals that outlive their clients."""

from pinfold.control.commands.terminals.registry import Terminals

__all__ = ["Terminals"]
