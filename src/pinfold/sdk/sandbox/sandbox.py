"""Sandboxes. `sync_sandbox` has the blocking face of this class."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from typing import Self, final

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.sandbox.controls import SandboxControls
from pinfold.sdk.sandbox.lifecycle import SnapshotsToDelete, delete_sandbox, require_files_to_fork
from pinfold.sdk.sandbox.options import SnapshotCount, settings_body
from pinfold.sdk.sandbox.sources import FETCH_SECONDS, GitSource, TarballSource, source_body
from pinfold.sdk.session import SANDBOXES, SandboxLink
from pinfold.sdk.storage.drive_wait import boot
from pinfold.sdk.storage.mounts import Mounts
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot
from pinfold.sdk.transport.api import ANSWER_TIMEOUT_SECONDS, Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Duration, Size, present


@final
class AsyncSandbox(SandboxControls):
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
        engine: str | None = None,
        snapshot: Snapshot | AsyncSnapshot | str | None = None,
        source: GitSource | TarballSource | None = None,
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
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        ports: Sequence[int] | None = None,
        private_previews: bool | None = None,
        wait: Duration = 0,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Create a sandbox and boot it. What is left out takes the server's default.

        `engine` is "container" or "microvm". A server that cannot give that one refuses.

        If another sandbox holds one of its drives, this call and each later resume through this
        handle wait up to `wait` for it, and then raise `ConflictError`.

        Without `network` it has the policy of the sandbox that `snapshot` was taken of, less the
        secrets, or else the server's default. `secrets` are added to that. If `source` cannot be
        fetched, there is no sandbox, and the error's code is "source_failed".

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
            network=network,
            secrets=secrets,
            ports=ports,
            private_previews=private_previews,
        )
        body = present(
            name=name,
            image=image,
            runtime=runtime,
            engine=engine,
            source=source_body(source, snapshot),
            **settings,
        )
        api = Api.of(client)
        silence = ANSWER_TIMEOUT_SECONDS + (FETCH_SECONDS if source or engine else 0)
        call = Call("POST", SANDBOXES if runtime else "/v3/sandboxes", body=body, timeout=silence)
        link = SandboxLink(api, (await boot(api, call, wait))["sandbox"], wait=wait)
        return AsyncSandbox(link, created=True, owned=True)

    @staticmethod
    async def get(name: str, *, wait: Duration = 0, client: Client | None = None) -> "AsyncSandbox":
        """Find a sandbox, without resuming it. A later resume waits up to `wait` for its drives."""
        return AsyncSandbox(await SandboxLink.find(Api.of(client), name, wait=wait))

    @staticmethod
    async def get_or_create(
        name: str,
        *,
        image: str | None = None,
        runtime: str | None = None,
        engine: str | None = None,
        snapshot: Snapshot | AsyncSnapshot | str | None = None,
        source: GitSource | TarballSource | None = None,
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
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        ports: Sequence[int] | None = None,
        private_previews: bool | None = None,
        wait: Duration = 0,
        client: Client | None = None,
    ) -> "AsyncSandbox":
        """Find a sandbox as it is, or else create it with these options.

        Callers that race get the same sandbox, and `created` is true for just one of them.
        """
        patience = Api.of(client).patience()
        while True:
            with suppress(NotFoundError):
                found = await AsyncSandbox.get(name, wait=wait, client=client)
                # The other create may yet fail. Ours waits for it, and then takes its place.
                if found.info.status != "pending":
                    return found
            try:
                sandbox = await AsyncSandbox.create(
                    name,
                    image=image,
                    runtime=runtime,
                    engine=engine,
                    snapshot=snapshot,
                    source=source,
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
                    network=network,
                    secrets=secrets,
                    ports=ports,
                    private_previews=private_previews,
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
    def created(self) -> bool:
        """Whether the call that gave this handle also made the sandbox."""
        return self._created

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.name} {self.info.status}>"

    def as_user(self, name: str) -> "AsyncSandbox":
        """The same sandbox, where commands, files and terminals are those of the user `name`."""
        return AsyncSandbox(self._link.for_user(name))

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
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        ports: Sequence[int] | None = None,
        private_previews: bool | None = None,
        wait: Duration = 0,
    ) -> "AsyncSandbox":
        """Boot a new sandbox with a copy of this one's files, but none of its processes.

        A running sandbox gives its files as they are now, or without `live` its current snapshot.
        The fork has the same settings, less the mounts, except for those given here.
        It has the same secrets too, unless `network` is given.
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
            network=network,
            secrets=secrets,
            ports=ports,
            private_previews=private_previews,
        )
        await require_files_to_fork(self._link, live=live)
        api, body = self._link.api, present(name=name, live=live, **settings)
        call = Call("POST", f"{self._link.path}/fork", body=body)
        link = SandboxLink(api, (await boot(api, call, wait))["sandbox"], wait=wait)
        return AsyncSandbox(link, created=True, owned=True)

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
