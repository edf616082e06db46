"""A drive is named storage, with a history of versions, that outlives sandboxes."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Final, final

from pinfold.model.errors import NotFoundError
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.storage.archives import Archive, receive_archive, send_archive
from pinfold.sdk.transport.api import Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import (
    Facade,
    as_facade,
    iterated,
    iterated_as,
    method,
    mirrored,
    static,
    waited,
    waited_as,
)
from pinfold.sdk.values import Duration, Json, Size, expiration_ms, present, segment, size_in_bytes

if TYPE_CHECKING:  # These are slow to import, and most programs never ask for them.
    from pinfold.sdk.files.operations import AsyncFiles, Files

DRIVES = "/v2/sandboxes/drives"
_DRIVE_EXTRAS = "/pinfold/v1/drives"


@dataclass(frozen=True, kw_only=True)
class DriveInfo(Record):
    """Holds a drive's state and settings. Sizes are in bytes."""

    id: str
    name: str
    version: int
    """The latest version, or 0 until the first writer has ended."""
    size: Annotated[int, Wire("sizeBytes")]
    """The size of the latest version."""
    max_size: Annotated[int, Wire("maxSizeBytes")]
    keep_versions: int
    """How many versions are kept."""
    idle_expiration: Annotated[
        timedelta | None, Wire(convert=lambda ms: timedelta(milliseconds=ms) or None)
    ]
    """How long it may go unused before it is deleted, or None for no limit."""
    holder: Annotated[str | None, Wire("currentSandboxName")]
    """The name of the sandbox that has it read-write."""
    readers: int
    """How many read-only mounts it has."""
    created_at: datetime
    last_used_at: datetime


@dataclass(frozen=True, kw_only=True)
class DriveVersion(Record):
    """Describes one version in a drive's history. Its size is in bytes."""

    version: int
    size: Annotated[int, Wire("sizeBytes")]
    origin: str
    """What made it: `session`, `restore`, `fork`, `import` or `upload`."""
    source: str | None
    """The sandbox that wrote it, the version that was restored or the drive that was forked."""
    created_at: datetime


@dataclass(frozen=True, kw_only=True)
class DriveChange:
    """Names a path that differs between two versions of a drive."""

    path: str
    r"""The relative path, which a sandbox chose. A non-UTF-8 byte is `\xNN`, a backslash `\\`."""
    kind: str
    """How the path differs: `added`, `changed` or `removed`."""


@dataclass(frozen=True, kw_only=True)
class DriveDiff(Record):
    """Lists the paths that differ between two versions of a drive."""

    base: int
    version: int
    changes: Sequence[DriveChange]
    """The changes, sorted by path."""
    truncated: bool
    """Whether there were more changes than the limit."""


@final
class AsyncDrive:
    """A drive holds files that outlive sandboxes. To use them, give it in a sandbox's `mounts`.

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
        """Return an existing drive unchanged, or else create an empty one with these options.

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
        """List the project's drives, sorted by name."""
        api = Api.of(client)
        query = {"namePrefix": prefix or None, "sortBy": "name", "sortOrder": "asc"}
        async for raw in api.pages(DRIVES, "drives", query):
            yield AsyncDrive(api, raw)

    @staticmethod
    async def import_archive(
        archive: Archive, *, name: str, client: Client | None = None
    ) -> "AsyncDrive":
        """Make a new drive from what `export` wrote, given as a path or a binary file.

        An import from a pipe is not retried.
        """
        api = Api.of(client)
        answer = await send_archive(api, f"{_DRIVE_EXTRAS}/{segment(name)}/import", archive)
        return AsyncDrive(api, answer["drive"])

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def info(self) -> DriveInfo:
        """The drive's description, as of the last answer from the server."""
        return self._info

    def __repr__(self) -> str:
        return f"<AsyncDrive {self.name} version {self._info.version}>"

    def files(self, *, version: int | None = None, wait: Duration = 0) -> "AsyncFiles":
        """Reach the files of the latest version, or the one given, with no sandbox.

        Paths start at the drive's top, `sudo` changes nothing, and `watch` is refused. Each call
        that writes commits one version, or nothing if it fails. If the drive has a writer, that
        call waits up to `wait` for it, and then raises a `ConflictError` that names the holder.
        """
        from pinfold.sdk.files.drive_link import DriveLink
        from pinfold.sdk.files.operations import AsyncFiles

        return AsyncFiles(DriveLink(self._api, self.name, self._extras, version, wait))

    async def refresh(self) -> DriveInfo:
        """Fetch `info` again."""
        return await self._update_info(Call("GET", self._path))

    async def update(
        self,
        *,
        max_size: Size | None = None,
        keep_versions: int | None = None,
        idle_expiration: Duration | None = None,
    ) -> DriveInfo:
        """Replace the settings given. Lowering `keep_versions` deletes the excess versions at once.

        `idle_expiration` may be "never".
        """
        body = _settings_body(max_size, keep_versions, idle_expiration)
        return await self._update_info(Call("PATCH", self._extras, body=body, idempotent=True))

    async def fork(self, name: str, *, version: int | None = None) -> "AsyncDrive":
        """Make a new drive from the latest version, or the one given. Nothing is copied."""
        call = Call("POST", f"{self._path}/fork", body=present(name=name, version=version))
        return AsyncDrive(self._api, (await self._api.json(call))["drive"])

    async def versions(self) -> AsyncGenerator[DriveVersion, None]:
        """List the versions that are kept, newest first."""
        async for raw in self._api.pages(f"{self._extras}/versions", "versions", {}):
            yield parse(DriveVersion, raw)

    async def diff(
        self, *, base: int | None = None, version: int | None = None, limit: int | None = None
    ) -> DriveDiff:
        """List the paths that differ from `base` to `version`: by default, the latest changes.

        Version 0 is the empty drive. `limit` is 10,000 changes unless given, and at most 100,000.
        """
        query = {"base": base, "version": version, "limit": limit}
        call = Call("GET", f"{self._extras}/diff", query, timeout=None)
        return parse(DriveDiff, await self._api.json(call))

    async def restore(self, version: int) -> DriveInfo:
        """Add a copy of an earlier version as the latest. The drive must have no writer."""
        return await self._update_info(
            Call("POST", f"{self._extras}/restore", body={"version": version})
        )

    async def export(self, destination: Archive, *, version: int | None = None) -> None:
        """Write an archive of the latest version, or the one given, to a path or a binary file.

        A path gets mode 0o600, and is replaced only once all of the archive is on the disk.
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

    async def _update_info(self, call: Call) -> DriveInfo:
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


def _files(inner: "AsyncFiles") -> "Files":
    from pinfold.sdk.files.operations import Files

    return Files(inner)


@final
class Drive(Facade[AsyncDrive]):
    """A drive holds files that outlive sandboxes. To use them, give it in a sandbox's `mounts`.

    Its methods never act on another drive that has since taken its name.
    """

    get_or_create = static(waited_as(_drive, AsyncDrive.get_or_create))
    get = static(waited_as(_drive, AsyncDrive.get))
    list = static(iterated_as(_drive, AsyncDrive.list))
    import_archive = static(waited_as(_drive, AsyncDrive.import_archive))

    name: Final[str] = mirrored(AsyncDrive.name)
    info: Final[DriveInfo] = mirrored(AsyncDrive.info)

    files = method(as_facade(_files, AsyncDrive.files))
    refresh = method(waited(AsyncDrive.refresh))
    update = method(waited(AsyncDrive.update))
    fork = method(waited_as(_drive, AsyncDrive.fork))
    versions = method(iterated(AsyncDrive.versions))
    diff = method(waited(AsyncDrive.diff))
    restore = method(waited(AsyncDrive.restore))
    export = method(waited(AsyncDrive.export))
    delete = method(waited(AsyncDrive.delete))
