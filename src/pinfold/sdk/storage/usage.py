"""What takes up the server's disk. Sizes are in bytes, and shared data counts in each sharer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import final

from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import Json


@dataclass(frozen=True, kw_only=True)
class ProjectUsage:
    project: str
    drives: int
    snapshots: int
    sandboxes: int
    images: int


@dataclass(frozen=True, kw_only=True)
class ItemUsage:
    kind: str
    """`drive`, `snapshot`, `sandbox` (a running one), `output` (of a stopped one) or `image`."""
    name: str
    project: str | None
    size: int
    limit: int | None
    sandbox: str | None
    """The one that holds a drive, or that a snapshot was taken of."""
    versions: int | None
    output: int | None
    """The part of a sandbox's size that is its commands' output."""


@dataclass(frozen=True, kw_only=True)
class StorageUsage:
    driver: str
    used: int
    free: int
    level: str
    """`ok`; `low`, when new work is refused; or `critical`, when sandboxes are stopped too."""
    projects: Sequence[ProjectUsage]
    items: Sequence[ItemUsage]
    """The 10,000 largest, largest first."""
    raw: Json = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Garbage:
    kind: str
    """`snapshot`, `drive`, `sandbox`, `volume` or `image`."""
    name: str
    project: str | None
    size: int
    reason: str
    raw: Json = field(repr=False, compare=False)


@final
class AsyncStorage:
    """An operator's token covers every project here, and any other token its own."""

    @staticmethod
    async def usage(*, client: Client | None = None) -> StorageUsage:
        """The room that is left, and what takes up the rest."""
        raw = await Api.of(client).json(Call("GET", "/pinfold/v1/storage"))
        return StorageUsage(
            driver=raw["storage"]["driver"],
            used=raw["storage"]["usedBytes"],
            free=raw["storage"]["freeBytes"],
            level=raw["storage"]["level"],
            projects=tuple(map(_project_usage, raw["projects"])),
            items=tuple(map(_item_usage, raw["items"])),
            raw=raw,
        )

    @staticmethod
    async def gc(*, dry_run: bool = False, client: Client | None = None) -> Sequence[Garbage]:
        """Remove what has expired, and return it. With `dry_run`, remove nothing."""
        body = {"dryRun": dry_run}
        call = Call("POST", "/pinfold/v1/gc", body=body, idempotent=dry_run, timeout=None)
        return [_garbage(raw) for raw in (await Api.of(client).json(call))["removed"]]


def _project_usage(raw: Json) -> ProjectUsage:
    return ProjectUsage(
        project=raw["project"],
        drives=raw["drivesBytes"],
        snapshots=raw["snapshotsBytes"],
        sandboxes=raw["sandboxesBytes"],
        images=raw["imagesBytes"],
    )


def _item_usage(raw: Json) -> ItemUsage:
    return ItemUsage(
        kind=raw["kind"],
        name=raw["name"],
        project=raw.get("project"),
        size=raw["sizeBytes"],
        limit=raw.get("limitBytes"),
        sandbox=raw.get("sandbox"),
        versions=raw.get("versions"),
        output=raw.get("outputBytes"),
    )


def _garbage(raw: Json) -> Garbage:
    return Garbage(
        kind=raw["kind"],
        name=raw["name"],
        project=raw.get("project"),
        size=raw["sizeBytes"],
        reason=raw["reason"],
        raw=raw,
    )


@final
class Storage:
    """An operator's token covers every project here, and any other token its own."""

    usage = static(waited(AsyncStorage.usage))
    gc = static(waited(AsyncStorage.gc))
