"""Keeps the pictures and PDFs that a run's model is shown, a file each, beside the journal.

The journal only names them, so it stays small. A file goes once no thread shows it.
"""

import hashlib
import shutil
from collections.abc import Collection
from pathlib import Path

from pinfold.agent.journal import Event
from pinfold.model.io.durable import sync_directory, write_durably
from pinfold.workspace.tools import Attachment


class AttachmentStore:
    """The store is a directory of files that are named by their SHA-256."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def save(self, attachment: Attachment) -> Event:
        """Store an attachment durably, and return what the journal should say of it."""
        if not self._directory.exists():
            self._directory.mkdir(0o700)
            sync_directory(self._directory.parent)
        digest = hashlib.sha256(attachment.data).hexdigest()
        write_durably(self._directory / digest, attachment.data)
        return {
            "media_type": attachment.media_type,
            "size": len(attachment.data),
            "sha256": digest,
            "width": attachment.width,
            "height": attachment.height,
            "pages": attachment.pages,
        }

    def load(self, saved: Event) -> bytes | None:
        """Return an attachment's bytes, or None if someone has deleted or changed its file."""
        try:
            data = (self._directory / saved["sha256"]).read_bytes()
        except FileNotFoundError:
            return None
        return data if hashlib.sha256(data).hexdigest() == saved["sha256"] else None

    def copy_from(self, other: "AttachmentStore") -> None:
        if other._directory.exists():
            shutil.copytree(other._directory, self._directory)

    def keep_only(self, digests: Collection[str]) -> None:
        for path in self._directory.glob("*"):
            if path.name not in digests:
                path.unlink()
