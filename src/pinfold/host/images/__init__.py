"""Base filesystems for sandboxes: built here, pulled from a registry or read from an archive."""

from pinfold.host.images.store import ImageStore

__all__ = ["ImageStore"]
