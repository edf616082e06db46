"""Stores what this machine remembers about projects, as small, private, versioned JSON files."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

from platformdirs import user_state_path

from pinfold.model.errors import PinfoldError
from pinfold.model.io.durable import locked, write_durably
from pinfold.workspace.transfer import Transfers

Kind: TypeAlias = Literal["panes", "consents", "setups", "logins"]
_FORMATS = {"panes": 2}
"""The format of each kind that is past its first. A kind's reader takes the earlier ones too."""


def digest(*parts: object) -> str:
    """Hash `parts`, which must be JSON, into a name."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class LocalStore:
    """Manages the directory with this machine's transfers, consents, set-ups, panes and logins."""

    def __init__(self) -> None:
        chosen = os.environ.get("PINFOLD_PANES_HOME")
        default = user_state_path("pinfold", appauthor=False) / "panes"
        self.directory = Path(chosen).expanduser().absolute() if chosen else default

    @cached_property
    def transfers(self) -> Transfers:
        return Transfers(self.private("transfers"))

    def private(self, name: str) -> Path:
        """Return a subdirectory that only this user can enter, whatever its parent's mode."""
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path := self.directory / name).mkdir(mode=0o700, exist_ok=True)
        return path

    def lock(self, *subject: str) -> AbstractContextManager[None]:
        return locked(self.private("locks") / digest(*subject))

    def read(self, kind: Kind, key: str) -> dict[str, Any] | None:
        path = self._path(kind, key)
        try:
            document: dict[str, Any] = json.loads(path.read_bytes())
            is_newer = document.pop("format") > _FORMATS.get(kind, 1)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            message = f"{path} is damaged. Restore it from a backup, or remove it."
            raise PinfoldError(message, code="pane_state_damaged") from None
        if is_newer:
            message = f"{path} is from a newer Pinfold. Upgrade."
            raise PinfoldError(message, code="pane_state_too_new")
        return document

    def read_all(self, kind: Kind) -> Iterator[dict[str, Any]]:
        paths = sorted((self.directory / kind).glob("*.json"))
        return filter(None, (self.read(kind, path.stem) for path in paths))

    def write(self, kind: Kind, key: str, document: Mapping[str, Any]) -> None:
        self.private(kind)
        with self.lock(kind):
            content = json.dumps({"format": _FORMATS.get(kind, 1), **document}, indent=2).encode()
            write_durably(self._path(kind, key), content)

    def remove(self, kind: Kind, key: str) -> None:
        self._path(kind, key).unlink(missing_ok=True)

    def _path(self, kind: Kind, key: str) -> Path:
        return self.directory / kind / f"{key}.json"
