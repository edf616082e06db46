"""Reports what takes up the server's disk, and removes what has expired."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, final

from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import static, waited
from pinfold.sdk.values import present


@dataclass(frozen=True, kw_only=True)
class ProjectUsage:
    """Counts the bytes that one project's drives, snapshots, sandboxes and images take up."""

    project: str
    drives: Annotated[int, Wire("drivesBytes")]
    snapshots: Annotated[int, Wire("snapshotsBytes")]
    sandboxes: Annotated[int, Wire("sandboxesBytes")]
    images: Annotated[int, Wire("imagesBytes")]
    build_cache: Annotated[int, Wire("buildCacheBytes", default=0)]


@dataclass(frozen=True, kw_only=True)
class ItemUsage:
    """Describes one thing that takes up the server's disk. Sizes are in bytes."""

    kind: str
    """It is a `drive`, `snapshot`, running `sandbox`, stopped one's `output`, `image` or
    `build-cache`."""
    name: str
    project: str | None
    size: Annotated[int, Wire("sizeBytes")]
    limit: Annotated[int | None, Wire("limitBytes")]
    sandbox: str | None
    """The sandbox that holds a drive, or that a snapshot was taken of."""
    versions: int | None
    """How many versions a drive has."""
    output: Annotated[int | None, Wire("outputBytes")]
    """The part of a sandbox's size that is its commands' output."""


@dataclass(frozen=True, kw_only=True)
class StorageUsage(Record):
    """Reports the server's disk use, in bytes. Shared data counts in each thing that shares it."""

    driver: Annotated[str, Wire("storage.driver")]
    used: Annotated[int, Wire("storage.usedBytes")]
    free: Annotated[int, Wire("storage.freeBytes")]
    level: Annotated[str, Wire("storage.level")]
    """How full it is: `ok`, `low` (new work is refused) or `critical` (sandboxes stop too)."""
    projects: Sequence[ProjectUsage]
    items: Sequence[ItemUsage]
    """The 10,000 largest items, largest first."""


@dataclass(frozen=True, kw_only=True)
class Garbage(Record):
    """Describes something that `gc` removed, or would remove. Its size is in bytes."""

    kind: str
    """Its kind: `snapshot`, `drive`, `sandbox`, `volume`, `image` or `build-cache`."""
    name: str
    project: str | None
    size: Annotated[int, Wire("sizeBytes")]
    reason: str


@final
class AsyncStorage:
    """Reports and frees the disk space of your project, or of all with an operator's token."""

    @staticmethod
    async def usage(*, client: Client | None = None) -> StorageUsage:
        """Report the room that is left, and what takes up the rest."""
        answer = await Api.of(client).json(Call("GET", "/pinfold/v1/storage"))
        return parse(StorageUsage, answer)

    @staticmethod
    async def gc(
        *, dry_run: bool = False, build_cache: bool = False, client: Client | None = None
    ) -> Sequence[Garbage]:
        """Delete what has expired or is unused, and list it. With `dry_run`, only list it.

        With `build_cache`, all of the build cache goes too.
        """
        body = present(dryRun=dry_run, buildCache=build_cache or None)
        call = Call("POST", "/pinfold/v1/gc", body=body, idempotent=dry_run, timeout=None)
        return [parse(Garbage, raw) for raw in (await Api.of(client).json(call))["removed"]]


@final
class Storage:
    """Reports and frees the disk space of your project, or of all with an operator's token."""

    usage = static(waited(AsyncStorage.usage))
    gc = static(waited(AsyncStorage.gc))
