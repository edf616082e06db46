"""This backend makes a workspace of a Pinfold sandbox."""

from pinfold.workspace.backends.sandbox.workspace import SandboxWorkspace, checkpoints_of, connect

__all__ = ["SandboxWorkspace", "checkpoints_of", "connect"]
