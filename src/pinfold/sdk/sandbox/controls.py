"""The part of a sandbox that changes and reaches one that exists."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from pinfold.model.errors import PinfoldError
from pinfold.sdk.files.files import AsyncFiles
from pinfold.sdk.network.policy import NetworkPolicy
from pinfold.sdk.network.ports import LOOPBACK, LocalAddress, forwarding, preview_url
from pinfold.sdk.network.secrets import Secret
from pinfold.sdk.records import SandboxInfo, SessionInfo, session_info
from pinfold.sdk.sandbox.lifecycle import roll_back
from pinfold.sdk.sandbox.options import SnapshotCount, settings_body
from pinfold.sdk.sandbox.runner import CommandRunner
from pinfold.sdk.session import SANDBOXES, SESSION
from pinfold.sdk.storage.mounts import Mounts
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot, id_of
from pinfold.sdk.transport.api import Call
from pinfold.sdk.values import Duration, Size, expiration_ms, milliseconds, present

if TYPE_CHECKING:
    from pinfold.sdk.accounts.groups import AsyncGroups
    from pinfold.sdk.accounts.users import AsyncUsers
    from pinfold.sdk.network.network import AsyncNetwork
    from pinfold.sdk.terminals.terminals import AsyncTerminals


class SandboxControls(CommandRunner):
    @property
    def name(self) -> str:
        return self._link.info.name

    @property
    def info(self) -> SandboxInfo:
        """As of the last answer from the server."""
        return self._link.info

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self._link)

    @property
    def network(self) -> "AsyncNetwork":
        from pinfold.sdk.network.network import AsyncNetwork  # Slow, and most programs never ask.

        return AsyncNetwork(self._link)

    @property
    def terminals(self) -> "AsyncTerminals":
        from pinfold.sdk.terminals.terminals import AsyncTerminals

        return AsyncTerminals(self._link)

    @property
    def users(self) -> "AsyncUsers":
        from pinfold.sdk.accounts.users import AsyncUsers

        return AsyncUsers(self._link)

    @property
    def groups(self) -> "AsyncGroups":
        from pinfold.sdk.accounts.groups import AsyncGroups

        return AsyncGroups(self._link)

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
        network: NetworkPolicy | None = None,
        secrets: Sequence[Secret] = (),
        ports: Sequence[int] | None = None,
        private_previews: bool | None = None,
    ) -> SandboxInfo:
        """Replace the settings given.

        Resources, `timeout`, `env` and `mounts` wait for the next session. `network` applies at
        once, and drops the earlier secrets. `secrets` without it are added to them.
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
            network=network,
            secrets=secrets,
            ports=ports,
            private_previews=private_previews,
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
        self, *, stop: bool = False, expiration: Duration | None = None, label: str | None = None
    ) -> AsyncSnapshot:
        """Save the files, but not the drives, as they are now. It runs on unless `stop` is true.

        The snapshot outlives the sandbox, until it goes unused for `expiration`, which may be
        "never". `label` is any text, by which you can find it in a list.
        """
        body = present(stop=stop, expiration=expiration_ms(expiration, "expiration"), label=label)
        answer = await self._link.json(Call("POST", f"{SESSION}/snapshot", body=body))
        self._link.learn_snapshot(answer["snapshot"]["id"], session_info(answer["session"]))
        return AsyncSnapshot(self._link.api, answer["snapshot"])

    async def rollback(self, snapshot: Snapshot | AsyncSnapshot | str) -> AsyncSnapshot | None:
        """Stop the sandbox, and have it resume from `snapshot`. Drives are not rolled back.

        Returns a snapshot of the files that it had, if any: roll back to that to undo this.
        """
        return await roll_back(self._link, id_of(snapshot))

    async def stop(self) -> SessionInfo:
        """End the running session, if there is one, and every process in it."""
        path = f"{await self._session_path(None)}/stop"
        answer = await self._link.change(Call("POST", path, body={}, idempotent=True))
        return session_info(answer["session"])

    async def url(self, port: int, *, expiration: Duration | None = None) -> str:
        """The preview URL of one of its `ports`.

        If previews are private, it ends in a new token, which lasts for `expiration` (a day).
        """
        return await preview_url(self._link, port, expiration)

    def forward_port(
        self,
        port: int,
        *,
        local_port: int = 0,
        local_host: str = LOOPBACK,
        on_error: Callable[[PinfoldError], object] | None = None,
    ) -> AbstractAsyncContextManager[LocalAddress]:
        """During the block, carry TCP connections from a local port, by default a free one.

        `port` need not be exposed. A connection that fails is reset, and `on_error` is told why,
        in another thread. Those still open at the end of the block are reset too.
        """
        return forwarding(self._link, port, LocalAddress(local_host, local_port), on_error)
