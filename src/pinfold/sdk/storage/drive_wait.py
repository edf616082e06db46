"""The CLI still imports from here."""

from pinfold.sdk.session import DriveWait as DriveWait
