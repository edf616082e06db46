"""Sandboxes. `sync_sandbox` has the blocking face of this class."""

from collections.abc import AsyncGenerator, Mapping
from typing import Self, final

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.sdk.api import Api, Call
from pinfold.sdk.client import Client
from pinfold.sdk.files import AsyncFiles
from pinfold.sdk.lifecycle import (
    SnapshotsToDelete,
    delete_sandbox,
    require_files_to_fork,
    roll_back,
)
from pinfold.sdk.link import SANDBOXES, SESSION, SandboxLink, sandbox_path
from pinfold.sdk.mounts import Mounts
from pinfold.sdk.records import SandboxInfo, SessionInfo, session_info
from pinfold.sdk.runner import CommandRunner
from pinfold.sdk.settings import SnapshotCount, settings_body, source_body
from pinfold.sdk.snapshots import AsyncSnapshot, Snapshot, id_of
from pinfold.sdk.values import Duration, Size, expiration_ms, milliseconds, present
from pinfold.sdk.waiting import boot, require_free


@final
class AsyncSandbox(CommandRunner):
    """A named Linux computer. A call that needs it running resumes it if it has stopped.

    Leaving the `async with` block of a sandbox from `create` or `fork` deletes it. One that was
    found by name, `get_or_create` included, is never deleted for you.
    """

    def __init__(self, link: SandboxLink, *, created: bool = False, owned: bool = False) -> None:
        super().__init__(link)
        self._created = created
        self._owned = owned

    @staticmethod
    async def create(
        name: str | None = None,
        *,
        image: str | None = None,
        runtime: str | None = None,
        snapshot: Snapshot | AsyncSnapshot | str | None = None,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        disk: Size | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        mounts: Mounts | None = None,
        snapshot_expiration: Duration | None = None,
        keep_last_snapshots: SnapshotCount | None = None,
        wait: Duration = 0,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Create a sandbox and boot it. What is left out takes the server's default.

        If another sandbox holds one of its drives, this call and each later resume through this
        handle wait up to `wait` for it, and then raise `ConflictError`.

        It stops after `timeout`, even if this call was cancelled before it could return it.
        """
        settings = settings_body(
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            disk=disk,
            timeout=timeout,
            env=env,
            tags=tags,
            persistent=persistent,
            mounts=mounts,
            snapshot_expiration=snapshot_expiration,
            keep_last_snapshots=keep_last_snapshots,
        )
        body = present(
            name=name, image=image, runtime=runtime, source=source_body(snapshot), **settings
        )
        api = Api.of(client)
        call = Call("POST", SANDBOXES if runtime else "/v3/sandboxes", body=body)
        link = SandboxLink(api, (await boot(api, call, wait))["sandbox"], wait=wait)
        return AsyncSandbox(link, created=True, owned=True)

    @staticmethod
    async def get(name: str, *, wait: Duration = 0, client: Client | None = None) -> "AsyncSandbox":
        """Find a sandbox, without resuming it. A later resume waits up to `wait` for its drives."""
        api = Api.of(client)
        answer = await api.json(Call("GET", sandbox_path(name)))
        return AsyncSandbox(SandboxLink(api, answer["sandbox"], wait=wait))

    @staticmethod
    async def get_or_create(
        name: str,
        *,
        image: str | None = None,
        runtime: str | None = None,
        snapshot: Snapshot | AsyncSnapshot | str | None = None,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        disk: Size | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        mounts: Mounts | None = None,
        snapshot_expiration: Duration | None = None,
        keep_last_snapshots: SnapshotCount | None = None,
        wait: Duration = 0,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Find a sandbox as it is, or else create it with these options.

        Callers that race get the same sandbox, and `created` is true for just one of them.
        """
        patience = Api.of(client).patience()
        while True:
            try:
                return await AsyncSandbox.get(name, wait=wait, client=client)
            except NotFoundError:
                pass
            try:
                sandbox = await AsyncSandbox.create(
                    name,
                    image=image,
                    runtime=runtime,
                    snapshot=snapshot,
                    vcpus=vcpus,
                    memory=memory,
                    processes=processes,
                    disk=disk,
                    timeout=timeout,
                    env=env,
                    tags=tags,
                    persistent=persistent,
                    mounts=mounts,
                    snapshot_expiration=snapshot_expiration,
                    keep_last_snapshots=keep_last_snapshots,
                    wait=wait,
                    client=client,
                )
            except InvalidRequestError as error:
                if error.code != "name_taken":
                    raise
                await patience.wait_or_raise(error)
            else:
                return AsyncSandbox(sandbox._link, created=True)

    @staticmethod
    async def list(
        *,
        prefix: str | None = None,
        tags: Mapping[str, str] | None = None,
        client: Client | None = None,
    ) -> AsyncGenerator["AsyncSandbox", None]:
        """The sandboxes that have all of `tags`: newest first, or by name given a `prefix`."""
        api, wanted = Api.of(client), dict(tags or {}).items()
        # The server filters by one tag only.
        query = {"tags": next((f"{key}:{value}" for key, value in wanted), None)}
        if prefix:
            query |= {"namePrefix": prefix, "sortBy": "name", "sortOrder": "asc"}
        async for raw in api.pages(SANDBOXES, "sandboxes", query):
            if wanted <= raw.get("tags", {}).items():
                yield AsyncSandbox(SandboxLink(api, raw))

    @property
    def name(self) -> str:
        return self._link.info.name

    @property
    def info(self) -> SandboxInfo:
        """As of the last answer from the server."""
        return self._link.info

    @property
    def created(self) -> bool:
        """Whether the call that gave this handle also made the sandbox."""
        return self._created

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._link)

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.name} {self.info.status}>"

    async def sessions(self) -> AsyncGenerator[SessionInfo, None]:
        """Each boot of this sandbox, newest first."""
        path = f"{SANDBOXES}/sessions"
        async for raw in self._link.api.pages(path, "sessions", {"name": self.name}):
            yield session_info(raw)

    async def refresh(self) -> SandboxInfo:
        """Fetch `info` again."""
        await self._link.refresh()
        return self.info

    async def update(
        self,
        *,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        disk: Size | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        mounts: Mounts | None = None,
        snapshot_expiration: Duration | None = None,
        keep_last_snapshots: SnapshotCount | None = None,
    ) -> SandboxInfo:
        """Replace the settings given.

        Resources, `timeout`, `env` and `mounts` wait for the next session.
        """
        body = settings_body(
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            disk=disk,
            timeout=timeout,
            env=env,
            tags=tags,
            persistent=persistent,
            mounts=mounts,
            snapshot_expiration=snapshot_expiration,
            keep_last_snapshots=keep_last_snapshots,
        )
        await self._link.change(Call("PATCH", self._link.path, body=body, idempotent=True))
        return self.info

    async def extend_timeout(self, duration: Duration) -> SessionInfo:
        """Let the running session last that much longer."""
        body = {"duration": milliseconds(duration, "duration")}
        answer = await self._link.json(Call("POST", f"{SESSION}/extend-timeout", body=body))
        self._link.learn_deadline(session := session_info(answer["session"]))
        return session

    async def resume(self, *, wait: Duration | None = None) -> SessionInfo:
        """Boot a session from the current snapshot, unless one is running.

        `wait`, for a held drive, defaults to the one that this handle was made with.
        """
        return await self._link.resume(self._link.wait if wait is None else wait)

    async def snapshot(
        self, *, stop: bool = False, expiration: Duration | None = None
    ) -> AsyncSnapshot:
        """Save the files, but not the drives, as they are now. It runs on unless `stop` is true.

        The snapshot outlives the sandbox, until it goes unused for `expiration`, which may be
        "never".
        """
        body = present(stop=stop, expiration=expiration_ms(expiration, "expiration"))
        answer = await self._link.json(Call("POST", f"{SESSION}/snapshot", body=body))
        self._link.learn_snapshot(answer["snapshot"]["id"], session_info(answer["session"]))
        return AsyncSnapshot(self._link.api, answer["snapshot"])

    async def rollback(self, snapshot: Snapshot | AsyncSnapshot | str) -> AsyncSnapshot | None:
        """Stop the sandbox, and have it resume from `snapshot`. Drives are not rolled back.

        Returns a snapshot of the files that it had, if any: roll back to that to undo this.
        """
        return await roll_back(self._link, id_of(snapshot))

    async def fork(
        self,
        name: str | None = None,
        *,
        live: bool = True,
        vcpus: int | None = None,
        memory: Size | None = None,
        processes: int | None = None,
        disk: Size | None = None,
        timeout: Duration | None = None,
        env: Mapping[str, str] | None = None,
        tags: Mapping[str, str] | None = None,
        persistent: bool | None = None,
        mounts: Mounts | None = None,
        snapshot_expiration: Duration | None = None,
        keep_last_snapshots: SnapshotCount | None = None,
        wait: Duration = 0,
    ) -> "AsyncSandbox":
        """Boot a new sandbox with a copy of this one's files, but none of its processes.

        A running sandbox gives its files as they are now, or without `live` its current snapshot.
        The fork has the same settings, less the mounts, except for those given here.
        """
        settings = settings_body(
            vcpus=vcpus,
            memory=memory,
            processes=processes,
            disk=disk,
            timeout=timeout,
            env=env,
            tags=tags,
            persistent=persistent,
            mounts=mounts,
            snapshot_expiration=snapshot_expiration,
            keep_last_snapshots=keep_last_snapshots,
        )
        await require_files_to_fork(self._link, live=live)
        api, body = self._link.api, present(name=name, live=live, **settings)
        call = Call("POST", f"{self._link.path}/fork", body=body)
        answer = await boot(
            api, call, wait, first=lambda: require_free(api, body.get("mounts", {}))
        )
        link = SandboxLink(api, answer["sandbox"], wait=wait)
        return AsyncSandbox(link, created=True, owned=True)

    async def stop(self) -> SessionInfo:
        """End the running session, if there is one, and every process in it."""
        path = f"{await self._session_path(None)}/stop"
        answer = await self._link.change(Call("POST", path, body={}, idempotent=True))
        return session_info(answer["session"])

    async def delete(
        self, *, snapshots: SnapshotsToDelete = "automatic", missing_ok: bool = False
    ) -> None:
        """Stop the sandbox, which commits its drives, and remove it.

        `snapshots` says which of its own go with it: the "automatic" ones that its stops saved,
        "all" or "none". One that another sandbox would resume from always stays.
        """
        await delete_sandbox(self._link, snapshots=snapshots, missing_ok=missing_ok)
        self._owned = False  # The name may be someone else's by the end of the block.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._owned:
            return
        try:
            with self._link.api.backend.shielded():
                await self.delete(missing_ok=True)
        except PinfoldError as failure:
            if error is None:
                raise
            error.add_note(f"Sandbox {self.name} could not be deleted: {failure}")
