"""This package keeps volumes, on btrfs or in plain directories, as `contract` describes."""

from pinfold.host.storage.contract import HoldStill, Storage
from pinfold.host.storage.drivers import choose_driver, open_storage

__all__ = ["HoldStill", "Storage", "choose_driver", "open_storage"]
