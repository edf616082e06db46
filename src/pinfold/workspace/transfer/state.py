"""This module stores uploads and links, in the format of docs/reference/storage.md."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.io.durable import locked, replacing, sync_directory, write_durably
from pinfold.workspace.transfer.records import FileVersion, Versions
from pinfold.workspace.transfer.safety.paths import decode, encode, join_records, split_records

FORMAT = 1
UNSENT_SECONDS = 24 * 3600
_SEARCHES = 8
_PATH_COLUMN = 48
_ABSENT = FileVersion(0, "0" * 40)


@dataclass(frozen=True, kw_only=True)
class UploadOrigin:
    """This records where an upload came from, and how its files were chosen."""

    root: str
    head: str | None
    excludes: list[str]
    include: list[str]
    """The exact paths that were included. A pattern is not kept, so it takes in no later file."""
    screened: list[str] = field(default_factory=list)
    """The included paths to which the rules still apply: ignored files that a pattern matched."""
    held_back: list[str]
    packs: list[str]
    """The packs that hold what was approved. Only these are sent: later ones may hold secrets."""


@dataclass(frozen=True)
class LinkRecord:
    """This is what is stored for the link to one sandbox."""

    name: str
    upload: str
    directory: str
    moved: dict[str, FileVersion | None] = field(default_factory=dict)
    """The files whose version in the marker is no longer the one that was uploaded."""
    undo: list[Any] = field(default_factory=list)
    branched: str | None = None
    """The digest of the changes that last went to a branch."""
    transaction: str | None = None
    """The id of the last apply or undo that was completed. See `apply.journal`."""


def index_info(versions: Versions) -> bytes:
    """Encode versions as `git update-index -z --index-info` reads them, with removals first."""
    rows = sorted(versions.items(), key=lambda row: row[1] is not None)
    return join_records(
        f"{(version or _ABSENT).mode:o} {(version or _ABSENT).oid}\t{path}"
        for path, version in rows
    )


def load_versions(stored: dict[str, Any]) -> dict[str, FileVersion | None]:
    return {path: version and FileVersion(*version) for path, version in stored.items()}


def save_json(path: Path, document: object) -> None:
    write_durably(path, json.dumps(document).encode())


def load_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        message = f"{path} is damaged. Restore it from a backup, or remove it and upload again."
        raise PinfoldError(message, code="transfer_state_damaged") from None


class Marker:
    """The marker is the last version of each file that both sides have seen: a merge's base."""

    def __init__(self, manifest: Path, moved: Versions) -> None:
        self.manifest = manifest
        self.moved = moved
        self._searches_left = _SEARCHES

    @cached_property
    def _rows(self) -> bytes:
        return self.manifest.read_bytes()

    @cached_property
    def _uploaded(self) -> dict[str, str]:
        # A row is parsed only when it is asked for. Mode and id have fixed widths.
        return {row[_PATH_COLUMN:]: row for row in split_records(self._rows)}

    def _row(self, path: str) -> str | None:
        """Find a path's row in the manifest: by scanning at first, and later through a dict."""
        if not self._searches_left:
            return self._uploaded.get(path)
        self._searches_left -= 1
        needle, tab = b"\t%s\0" % encode(path), -1
        while (tab := self._rows.find(needle, tab + 1)) != -1:
            start = self._rows.rfind(b"\0", 0, tab) + 1
            if tab + 1 - start == _PATH_COLUMN:  # Otherwise it is a tab within a name.
                return decode(self._rows[start:tab])
        return None

    def get(self, path: str) -> FileVersion | None:
        if path in self.moved:
            return self.moved[path]
        row = self._row(path)
        return FileVersion(int(row[:6], 8), row[7:47]) if row else None

    def paths(self) -> set[str]:
        gone = {path for path, version in self.moved.items() if version is None}
        return {*self._uploaded, *self.moved} - gone

    def files(self) -> dict[str, FileVersion]:
        return {path: version for path in self.paths() if (version := self.get(path))}


class StateDirectory:
    """The state directory holds one user's uploads, links, apply journals and locks."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked(directory / "lock"):
            if not (stamp := directory / "format").exists():
                directory.chmod(0o700)
                for name in ("uploads", "links", "journals", "locks"):
                    (directory / name).mkdir(exist_ok=True)
                save_json(stamp, FORMAT)
            elif (found := load_json(stamp)) != FORMAT:
                raise PinfoldError(
                    f"{directory} has format {found}, and this Pinfold knows {FORMAT}. Upgrade it.",
                    code="transfer_state_too_new",
                )

    def lock(self, subject: str) -> AbstractContextManager[None]:
        return locked(self.directory / "locks" / _key(subject))

    def journal(self, root: Path) -> Path:
        return self.directory / "journals" / f"{_key(str(root))}.json"

    def upload(self, upload: str) -> Path:
        return self.directory / "uploads" / upload

    def origin(self, upload: str) -> UploadOrigin:
        try:
            return UploadOrigin(**load_json(self.upload(upload) / "origin.json"))
        except FileNotFoundError:
            message = "The files of this plan were discarded. Make another plan."
            raise NotFoundError(message, code="plan_discarded") from None

    def find(self, name: str) -> LinkRecord | None:
        return self._load(self._link(name))

    def record(self, name: str) -> LinkRecord:
        if record := self.find(name):
            return record
        message = f"{self.directory} has no record of an upload to {name!r}."
        raise NotFoundError(message, code="link_not_found")

    def records(self) -> Iterator[LinkRecord]:
        return filter(None, map(self._load, (self.directory / "links").glob("*.json")))

    def save(self, record: LinkRecord) -> None:
        save_json(self._link(record.name), vars(record))

    def save_origin(self, upload: str, origin: UploadOrigin) -> None:
        save_json(self.upload(upload) / "origin.json", asdict(origin))

    def remove(self, name: str) -> None:
        self._link(name).unlink(missing_ok=True)

    def copy_in(self, other: "StateDirectory", record: LinkRecord) -> None:
        """Durably copy a link and its upload from `other`. One that was cut short can be redone."""
        with self.lock("uploads"):
            shutil.rmtree(target := self.upload(record.upload), ignore_errors=True)
            shutil.copytree(other.upload(record.upload), target, copy_function=_link_or_copy)
            for directory, _, _ in os.walk(target):
                sync_directory(Path(directory))
            sync_directory(target.parent)
            self.save(record)

    def sweep(self, upload: str | None = None) -> None:
        """Delete `upload` unless a link needs it, and any other that has lain unused for a day."""
        with self.lock("uploads"):
            needed = {record.upload for record in self.records()}
            for path in (self.directory / "uploads").iterdir():
                if path.name not in needed and (
                    path.name == upload or time.time() - path.stat().st_mtime > UNSENT_SECONDS
                ):
                    (path / "origin.json").unlink(missing_ok=True)
                    shutil.rmtree(path)

    def _link(self, name: str) -> Path:
        return self.directory / "links" / f"{_key(name)}.json"

    def _load(self, path: Path) -> LinkRecord | None:
        try:
            stored = load_json(path)
        except FileNotFoundError:
            return None
        return LinkRecord(**{**stored, "moved": load_versions(stored["moved"])})


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        with open(source, "rb") as original, replacing(Path(target)) as copy:
            shutil.copyfileobj(original, copy)


def _key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]
