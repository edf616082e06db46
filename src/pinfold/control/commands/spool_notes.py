"""Small files beside a command's output, which a restarted server reads."""

import json
import logging
from pathlib import Path
from typing import Any

from pinfold.model.errors import UnavailableError

log = logging.getLogger(__name__)

_FORMAT = 1


def read_note(path: Path) -> tuple[dict[str, Any], bytes] | None:
    """Return its fields and its body, or None if there is no such note."""
    try:
        head, _, body = path.read_bytes().partition(b"\n")
        fields = json.loads(head)
    except (FileNotFoundError, ValueError):  # A crash of the machine may leave it empty.
        return None
    if fields.pop("format") > _FORMAT:
        raise UnavailableError("A newer Pinfold started this command. Upgrade the server.")
    return fields, body


def write_note(path: Path, fields: dict[str, Any], body: bytes = b"") -> None:
    """Replace the note, or log why not.

    A full disk must not take a command away from whoever is about to free some space.
    """
    draft = path.with_suffix(".new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(json.dumps({"format": _FORMAT, **fields}).encode() + b"\n" + body)
        draft.replace(path)
    except OSError as error:
        log.warning("%s of %s was not saved: %s", path.name, path.parent.name, error)
