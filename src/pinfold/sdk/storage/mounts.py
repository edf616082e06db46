"""A mount says how a sandbox gets a drive. This module has its type and its wire form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, final

from pinfold.sdk.values import Json, present, remote_path

if TYPE_CHECKING:
    from pinfold.sdk.storage.drives import AsyncDrive, Drive


@final
@dataclass(frozen=True, init=False)
class Mount:
    """A mount names a drive, and the terms on which a sandbox gets it.

    A drive has one writer at a time, whose changes become a new version when its session ends.
    `discard` drops the changes, and `keep` commits only those under its paths, relative to the
    drive's top. Any number of `read_only` mounts each see the files frozen as they were when the
    session began. `version` mounts that version rather than the latest.
    """

    drive: str
    read_only: bool
    version: int | None
    discard: bool
    keep: tuple[str, ...] | None

    def __init__(
        self,
        drive: "Drive | AsyncDrive | str",
        *,
        read_only: bool = False,
        version: int | None = None,
        discard: bool = False,
        keep: Iterable[str] | None = None,
    ) -> None:
        if isinstance(keep, str):
            raise TypeError(f"keep takes a list of paths, as in [{keep!r}].")
        vars(self).update(
            drive=drive if isinstance(drive, str) else drive.name,
            read_only=read_only,
            version=version,
            discard=discard,
            keep=None if keep is None else tuple(map(remote_path, keep)),
        )


Mounts: TypeAlias = Mapping[str, "Mount | Drive | AsyncDrive | str"]


def mounts_body(mounts: Mounts) -> Json:
    return {
        remote_path(path): _body(each if isinstance(each, Mount) else Mount(each))
        for path, each in mounts.items()
    }


def _body(mount: Mount) -> Json:
    return present(
        drive=mount.drive,
        mode="snapshot" if mount.read_only else "read-write",
        version=mount.version,
        discard=mount.discard or None,
        keepPaths=mount.keep,
    )


def parse_mount(raw: Json) -> Mount:
    return Mount(
        raw["drive"],
        read_only=raw["mode"] != "read-write",
        version=raw.get("version"),
        discard=raw.get("discard", False),
        keep=raw.get("keepPaths"),
    )


def parse_mounts(raw: Json) -> dict[str, Mount]:
    """Make the mounts, by path, from their wire form."""
    return {path: parse_mount(each) for path, each in raw.items()}
