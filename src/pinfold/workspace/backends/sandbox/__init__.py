"""This backend makes a workspace of a Pinfold sandbox."""

from pinfold.workspace.backends.sandbox.workspace import SandboxWorkspace, connect

__all__ = ["SandboxWorkspace", "connect"]
