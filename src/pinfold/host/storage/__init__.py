"""Volumes, on btrfs or in plain directories. `contract` says what both promise."""

from pinfold.host.storage.choice import choose_driver
from pinfold.host.storage.contract import HoldStill, Storage
from pinfold.host.storage.opening import open_storage

__all__ = ["HoldStill", "Storage", "choose_driver", "open_storage"]
