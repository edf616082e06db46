"""This backend makes a workspace of a directory on this machine. It has no isolation at all."""

from pinfold.workspace.backends.local.workspace import connect

__all__ = ["connect"]
