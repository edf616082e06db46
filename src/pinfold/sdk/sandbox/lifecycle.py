"""The CLI still imports this name from here."""

from pinfold.model.choices import SnapshotsToDelete as SnapshotsToDelete
