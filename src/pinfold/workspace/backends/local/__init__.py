"""A directory on this machine as a workspace. It has no isolation of any kind."""

from pinfold.workspace.backends.local.workspace import connect

__all__ = ["connect"]
