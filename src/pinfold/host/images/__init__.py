"""Provides sandboxes' base filesystems: built here, pulled from a registry or read from a tar."""

from pinfold.host.images.store import ImageStore

__all__ = ["ImageStore"]
