"""Lists what a backup holds besides the catalog. A tree may be stored as a diff from another."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from pinfold.control.catalog import Tables
from pinfold.control.storage.archive_parts import Document
from pinfold.host.images.store import ImageStore
from pinfold.host.machine import VolumeKind
from pinfold.model.machine.image_config import ImageConfig
from pinfold.model.machine.images import Image
from pinfold.model.records import Session, Snapshot
from pinfold.model.units import GIB

CONTENTS = "contents.json"
MAX_CONTENTS_BYTES = GIB

_Volume = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,200}$")]
_FileName = Annotated[str, Field(pattern=r"^\w[\w.-]{0,200}$")]


class SavedImage(Document):
    """This describes an image in a backup, stored as a change to the image `earlier`, if any."""

    digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
    layers: list[str]
    user: str
    env: dict[str, str]
    cwd: str
    size_bytes: int
    earlier: str | None
    config: dict[str, Any] | None = None
    """The `config` object of OCI, which format 1 lacks."""
    author: str = ""

    @property
    def stream(self) -> str:
        return f"images/{self.digest.removeprefix('sha256:')}.tar"

    @property
    def label(self) -> str:
        return f"the image {self.digest[:19]}"

    def image(self) -> Image:
        config = ImageConfig.plain(self.user, self.env, self.cwd)
        if self.config is not None:
            config = ImageConfig.from_oci(self.config, author=self.author)
        return Image(self.digest, self.user, self.env, self.cwd, self.size_bytes, config)


class SavedVolume(Document):
    """This describes a volume in a backup, stored as a change to the volume `earlier`, if any."""

    id: _Volume
    kind: VolumeKind
    label: str
    earlier: _Volume | None
    session: str | None = None
    """The id of the session that was writing it, if one was."""

    @property
    def stream(self) -> str:
        return f"volumes/{self.id}.tar"


class SmallFiles(Document):
    """The small files of a home are its settings, keys and local tokens."""

    config: bytes | None
    network: bytes | None
    keys: dict[_FileName, bytes]
    tokens: dict[str, str]
    """The local tokens by account name, since on another machine a uid may be someone else's."""


class Contents(Document):
    """Lists the streams after a backup's catalog, in order. A diff follows its `earlier` tree."""

    files: SmallFiles
    has_audit_log: bool = False
    has_output: bool = False
    """Whether the backup holds the commands' output. Format 1 has no output and no audit log."""
    images: list[SavedImage]
    volumes: list[SavedVolume]


def list_images(tables: Tables, store: ImageStore) -> list[SavedImage]:
    named = tables.images.values("digest") + tables.sandboxes.values("image_digest")
    for rows in (tables.sessions, tables.snapshots):
        named += rows.values("image_digest", where=rows.c.volume.is_not(None))
    saved: list[SavedImage] = []
    # In this order, each comes after the one with which it has the most layers in common.
    for layers, digest in sorted((list(store.layers(each)), each) for (each,) in set(named)):
        image = store.get(digest)
        related = saved and saved[-1].layers[:1] == layers[:1]
        saved.append(
            SavedImage(
                digest=digest,
                layers=layers,
                user=image.user,
                env=dict(image.env),
                cwd=image.cwd,
                size_bytes=image.size_bytes,
                earlier=saved[-1].digest if related else None,
                config=image.config.to_oci(),
                author=image.config.author,
            )
        )
    return saved


def list_volumes(tables: Tables) -> list[SavedVolume]:
    saved: dict[str, SavedVolume] = {}
    active = tables.sessions.all(tables.sessions.c.volume.is_not(None))
    for each in (*_of_drives(tables, active), *_of_sandboxes(tables, active)):
        saved.setdefault(each.id, each)  # A forked or restored version shares its volume.
    return list(saved.values())


def _of_drives(tables: Tables, active: list[Session]) -> Iterator[SavedVolume]:
    writers = {session.id for session in active}
    latest_of_family: dict[str, str] = {}
    for drive in tables.drives.all():
        family, name = drive.root_id or drive.id, f"the drive {drive.project}/{drive.name}"
        earlier = latest_of_family.get(family)
        for version in sorted(tables.versions.all(drive_id=drive.id), key=lambda v: v.number):
            label = f"version {version.number} of {name}"
            yield SavedVolume(id=version.volume, kind="drive", label=label, earlier=earlier)
            earlier = latest_of_family[family] = version.volume
        mount = tables.mounts.first(lease=drive.id)
        if mount and mount.session_id in writers and mount.commits:
            yield SavedVolume(
                id=mount.volume, kind="drive", label=name, earlier=earlier, session=mount.session_id
            )


def _of_sandboxes(tables: Tables, active: list[Session]) -> Iterator[SavedVolume]:
    lineage = _Lineage()
    for snapshot in tables.snapshots.all():
        earlier = lineage.add(snapshot)
        if snapshot.volume:
            label = f"the snapshot {snapshot.id}"
            yield SavedVolume(id=snapshot.volume, kind="layer", label=label, earlier=earlier)
    for session in active:
        config = tables.sandboxes.one(id=session.sandbox_id).config
        if session.volume and (session.ending.snapshot if session.ending else config.persistent):
            yield SavedVolume(
                id=session.volume,
                kind="layer",
                label=f"the sandbox {session.project}/{session.sandbox_name}",
                earlier=lineage.closest(session.parent_snapshot_id),
                session=session.id,
            )


class _Lineage:
    """Finds, among the snapshots added so far, the volume that a snapshot's child is most like."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}
        """Maps a deleted snapshot to its nearest undeleted ancestor, or else its oldest one."""
        self._volumes: dict[str, str] = {}

    def closest(self, parent_id: str | None) -> str | None:
        return self._volumes.get(self._stand_ins.get(parent_id, parent_id)) if parent_id else None

    def add(self, snapshot: Snapshot) -> str | None:
        parent = snapshot.parent_id and self._stand_ins.get(snapshot.parent_id, snapshot.parent_id)
        earlier = self.closest(snapshot.parent_id)
        if snapshot.volume:
            self._volumes[snapshot.id] = snapshot.volume
            if parent:
                # Forks of a snapshot that is gone still have its files in common.
                self._volumes.setdefault(parent, snapshot.volume)
        elif parent:
            self._stand_ins[snapshot.id] = parent
        return earlier
