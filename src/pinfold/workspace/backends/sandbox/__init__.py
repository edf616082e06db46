"""A Pinfold sandbox as a workspace."""

from pinfold.workspace.backends.sandbox.workspace import SandboxWorkspace, connect

__all__ = ["SandboxWorkspace", "connect"]
