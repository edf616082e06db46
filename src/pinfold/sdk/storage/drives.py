"""Drives: named storage, with a history, that outlives sandboxes."""

from collections.abc import AsyncGenerator
from typing import final

from pinfold.model.errors import NotFoundError
from pinfold.sdk.records import parse
from pinfold.sdk.storage.archives import Archive, receive_archive, send_archive
from pinfold.sdk.storage.drive_records import (
    DriveDiff,
    DriveInfo,
    DriveVersion,
)
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import (
    Facade,
    iterated,
    iterated_as,
    method,
    static,
    waited,
    waited_as,
)
from pinfold.sdk.values import Duration, Json, Size, expiration_ms, present, segment, size_in_bytes

DRIVES = "/v2/sandboxes/drives"
_DRIVE_EXTRAS = "/pinfold/v1/drives"


@final
class AsyncDrive:
    """Files that outlive sandboxes. To read or write them, give the drive in a sandbox's `mounts`.

    Its methods never act on another drive that has since taken its name.
    """

    def __init__(self, api: Api, raw: Json) -> None:
        self._api = api
        self._info = parse(DriveInfo, raw)
        self._path = f"{DRIVES}/{segment(self._info.id)}"
        self._extras = f"{_DRIVE_EXTRAS}/{segment(self._info.id)}"

    @staticmethod
    async def get_or_create(
        name: str,
        *,
        max_size: Size | None = None,
        keep_versions: int | None = None,
        idle_expiration: Duration | None = None,
        client: Client | None = None,
    ) -> "AsyncDrive":
        """Find a drive as it is, or else create an empty one with these options.

        A drive is never deleted for you, unless it goes unused for an `idle_expiration`.
        """
        api, body = Api.of(client), _settings_body(max_size, keep_versions, idle_expiration)
        call = Call("POST", f"{DRIVES}/{segment(name)}", body=body, idempotent=True)
        return AsyncDrive(api, (await api.json(call))["drive"])

    @staticmethod
    async def get(name: str, *, client: Client | None = None) -> "AsyncDrive":
        """Find a drive by its name or id."""
        api = Api.of(client)
        return AsyncDrive(api, (await api.json(Call("GET", f"{DRIVES}/{segment(name)}")))["drive"])

    @staticmethod
    async def list(
        *, prefix: str | None = None, client: Client | None = None
    ) -> AsyncGenerator["AsyncDrive", None]:
        """The project's drives, by name."""
        api = Api.of(client)
        query = {"namePrefix": prefix or None, "sortBy": "name", "sortOrder": "asc"}
        async for raw in api.pages(DRIVES, "drives", query):
            yield AsyncDrive(api, raw)

    @staticmethod
    async def import_archive(
        archive: Archive, *, name: str, client: Client | None = None
    ) -> "AsyncDrive":
        """Make a new drive from what `export` wrote, given as a path or a binary file."""
        api = Api.of(client)
        answer = await send_archive(api, f"{_DRIVE_EXTRAS}/{segment(name)}/import", archive)
        return AsyncDrive(api, answer["drive"])

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def info(self) -> DriveInfo:
        """As of the last answer from the server."""
        return self._info

    def __repr__(self) -> str:
        return f"<AsyncDrive {self.name} version {self._info.version}>"

    async def refresh(self) -> DriveInfo:
        """Fetch `info` again."""
        return await self._learn(Call("GET", self._path))

    async def update(
        self,
        *,
        max_size: Size | None = None,
        keep_versions: int | None = None,
        idle_expiration: Duration | None = None,
    ) -> DriveInfo:
        """Replace the settings given. A lower `keep_versions` deletes the oldest at once.

        `idle_expiration` may be "never".
        """
        body = _settings_body(max_size, keep_versions, idle_expiration)
        return await self._learn(Call("PATCH", self._extras, body=body, idempotent=True))

    async def fork(self, name: str, *, version: int | None = None) -> "AsyncDrive":
        """A new drive that starts as the latest version, or the one given. Nothing is copied."""
        call = Call("POST", f"{self._path}/fork", body=present(name=name, version=version))
        return AsyncDrive(self._api, (await self._api.json(call))["drive"])

    async def versions(self) -> AsyncGenerator[DriveVersion, None]:
        """The versions that are kept, newest first."""
        async for raw in self._api.pages(f"{self._extras}/versions", "versions", {}):
            yield parse(DriveVersion, raw)

    async def diff(
        self, *, base: int | None = None, version: int | None = None, limit: int | None = None
    ) -> DriveDiff:
        """The paths that differ from `base` to `version`: by default, what the latest changed.

        Version 0 is the empty drive. `limit` is 10,000 changes unless given, and at most 100,000.
        """
        query = {"base": base, "version": version, "limit": limit}
        call = Call("GET", f"{self._extras}/diff", query, timeout=None)
        return parse(DriveDiff, await self._api.json(call))

    async def restore(self, version: int) -> DriveInfo:
        """Make an earlier version the latest, as a new one. The drive must have no writer."""
        return await self._learn(Call("POST", f"{self._extras}/restore", body={"version": version}))

    async def export(self, destination: Archive, *, version: int | None = None) -> None:
        """Write an archive of the latest version, or the one given, to a path or a binary file.

        A path is replaced only once all of the archive is on the disk.
        """
        call = Call("GET", f"{self._extras}/export", {"version": version})
        await receive_archive(self._api, call, destination)

    async def delete(self, *, missing_ok: bool = False) -> None:
        """Delete the drive and all its versions. It must have no writer."""
        try:
            await self._api.json(Call("DELETE", self._path, idempotent=missing_ok))
        except NotFoundError:
            if not missing_ok:
                raise

    async def _learn(self, call: Call) -> DriveInfo:
        self._info = parse(DriveInfo, (await self._api.json(call))["drive"])
        return self._info


def _settings_body(
    max_size: Size | None, keep_versions: int | None, idle_expiration: Duration | None
) -> Json:
    return present(
        maxSizeBytes=None if max_size is None else size_in_bytes(max_size),
        keepVersions=keep_versions,
        idleExpiration=expiration_ms(idle_expiration, "idle_expiration"),
    )


def _drive(inner: AsyncDrive) -> "Drive":
    return Drive(inner)


@final
class Drive(Facade[AsyncDrive]):
    """Files that outlive sandboxes. To read or write them, give the drive in a sandbox's `mounts`.

    Its methods never act on another drive that has since taken its name.
    """

    get_or_create = static(waited_as(_drive, AsyncDrive.get_or_create))
    get = static(waited_as(_drive, AsyncDrive.get))
    list = static(iterated_as(_drive, AsyncDrive.list))
    import_archive = static(waited_as(_drive, AsyncDrive.import_archive))

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def info(self) -> DriveInfo:
        """As of the last answer from the server."""
        return self._inner.info

    refresh = method(waited(AsyncDrive.refresh))
    update = method(waited(AsyncDrive.update))
    fork = method(waited_as(_drive, AsyncDrive.fork))
    versions = method(iterated(AsyncDrive.versions))
    diff = method(waited(AsyncDrive.diff))
    restore = method(waited(AsyncDrive.restore))
    export = method(waited(AsyncDrive.export))
    delete = method(waited(AsyncDrive.delete))
