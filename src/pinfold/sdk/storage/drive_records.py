"""The CLI still imports from here."""

from pinfold.sdk.storage.drives import DriveInfo as DriveInfo
from pinfold.sdk.storage.drives import DriveVersion as DriveVersion
