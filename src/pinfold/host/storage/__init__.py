"""This package keeps volumes, on btrfs or in plain directories, as `contract` describes."""

from pinfold.host.storage.contract import Storage

__all__ = ["Storage"]
