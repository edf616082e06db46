"""What an operation on a link works with, while it holds the link's lock."""

from pathlib import Path

from pinfold.workspace.transfer.git.objects import Objects
from pinfold.workspace.transfer.safety.paths import parents
from pinfold.workspace.transfer.safety.rules import Rules
from pinfold.workspace.transfer.state import Marker, Record, State


class Context:
    def __init__(self, state: State, record: Record, objects: Objects) -> None:
        self.state = state
        self.record = record
        self.objects = objects
        self.origin = state.origin(record.upload)
        self.root = Path(self.origin.root)
        self.rules = Rules(self.origin.excludes, self.origin.include)
        self.marker = Marker(objects.directory / "manifest", record.moved)
        self._held_back = frozenset(self.origin.held_back)

    def is_held_back(self, path: str) -> bool:
        """Whether it was kept from the upload, or would be for its name."""
        if path in self.rules.include:
            return False
        names = (path, *(f"{parent}/" for parent in parents(path)))
        return not self._held_back.isdisjoint(names) or self.rules.hold(path) is not None
