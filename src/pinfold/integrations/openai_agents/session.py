"""A session's life: its start, what it saves, and its end."""

import io
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, cast
from urllib.parse import urlsplit

from agents.sandbox import errors
from agents.sandbox.materialization import MaterializationResult
from agents.sandbox.types import ExposedPortEndpoint

from pinfold.integrations.openai_agents import persistence
from pinfold.integrations.openai_agents.accounts import add_accounts, make_root
from pinfold.integrations.openai_agents.lease import Lease, logger
from pinfold.integrations.openai_agents.operations import Operations
from pinfold.integrations.openai_agents.state import PinfoldSandboxSessionState
from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.sdk.sandbox.sandbox import AsyncSandbox
from pinfold.sdk.transport.client import Client

_READY = "/var/lib/openai-agents/ready-{name}"
"""Made once the workspace is whole: a state may have been saved before that."""


async def was_started(sandbox: AsyncSandbox) -> bool:
    return await sandbox.files.exists(_READY.format(name=sandbox.name))


class Session(Operations):
    state: PinfoldSandboxSessionState

    def __init__(
        self, sandbox: AsyncSandbox, state: PinfoldSandboxSessionState, client: Client
    ) -> None:
        super().__init__(sandbox)
        self.state = state
        self._lease = Lease(sandbox)
        self._started = False
        self._client = client
        self._taken: str | None = None
        """The snapshot that the latest save took, if it took one."""

    async def running(self) -> bool:
        # The runner starts a session that it is handed only if this is false.
        try:
            return self._started and (await self.sandbox.refresh()).status == "running"
        except NotFoundError:
            return False

    async def _ensure_backend_started(self) -> None:
        await self.sandbox.resume()
        self._lease.hold()
        self._environment = None
        self._set_start_state_preserved(self.state.workspace_root_ready)

    async def _prepare_backend_workspace(self) -> None:
        if not self.state.workspace_root_ready:
            await make_root(self.sandbox, self.state.manifest)
        # Before a restore, which gives files back to their owners.
        await self.provision_manifest_accounts()

    async def provision_manifest_accounts(self) -> None:
        await add_accounts(self.sandbox, self.state.manifest)

    async def _apply_manifest(
        self, *, only_ephemeral: bool = False, provision_accounts: bool = True
    ) -> MaterializationResult:
        if provision_accounts and not only_ephemeral:
            await self.provision_manifest_accounts()
        return await super()._apply_manifest(
            only_ephemeral=only_ephemeral, provision_accounts=False
        )

    async def _can_skip_snapshot_restore_on_resume(self, *, is_running: bool) -> bool:
        """The SDK would restore over a workspace that differs, but that is the newer work."""
        return True

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _after_start(self) -> None:
        await self.sandbox.files.write(_READY.format(name=self.sandbox.name), b"", sudo=True)
        self._started = True

    async def _after_start_failed(self) -> None:
        await self._lease.release()

    async def _persist_snapshot(self) -> None:
        # The runner stops a session that failed to start too, and what is saved must survive that.
        if not self.state.workspace_root_ready:
            return
        replaced, self._taken = await self._saved_snapshot(), None
        try:
            await super()._persist_snapshot()
        except Exception as error:
            # The runner's next step is to delete the sandbox, and with it the only copy.
            with suppress(PinfoldError):
                rescue = self._taken or (await self.sandbox.snapshot()).id
                error.add_note(f"The sandbox's files are kept in the snapshot {rescue}.")
            raise
        if replaced:
            try:
                await persistence.discard(replaced, self._client)
            except PinfoldError as error:
                logger.warning("The snapshot %s could not be deleted: %s", replaced, error)

    async def _saved_snapshot(self) -> str | None:
        """Finds the snapshot that the store refers to, which the next save leaves unnamed."""
        store, dependencies = self.state.snapshot, self.dependencies
        if self.state.options.workspace_persistence != "snapshot":
            return None
        try:
            if not await store.restorable(dependencies=dependencies):
                return None
            with await store.restore(dependencies=dependencies) as saved:
                return persistence.referred_snapshot(cast(IO[bytes], saved))
        except Exception as error:  # The store may be anyone's code, and the save must go on.
            logger.warning("What the session last saved could not be read: %s", error)
            return None

    async def persist_workspace(self) -> io.IOBase:
        root = self.state.manifest.root
        native = self.state.options.workspace_persistence == "snapshot"
        if native and self._persist_workspace_skip_relpaths():
            logger.warning("A snapshot cannot leave out ephemeral paths, so a tar is saved.")
            native = False
        try:
            if native:
                self._taken = (await self.sandbox.snapshot()).id
                return cast(io.IOBase, persistence.reference_to(self._taken))
            return cast(io.IOBase, await persistence.save_tar(self.sandbox, root, self._unsaved()))
        except PinfoldError as error:
            raise errors.WorkspaceArchiveReadError(
                path=Path(root), context={"reason": error.message}, cause=error
            ) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self.state.manifest.root
        try:
            if not self.state.workspace_root_ready:
                await self._prepare_backend_workspace()
            await persistence.restore(self.sandbox, root, self._unsaved(), cast(IO[bytes], data))
        except PinfoldError as error:
            raise errors.WorkspaceArchiveWriteError(
                path=Path(root), message=error.message, cause=error
            ) from error

    def _unsaved(self) -> set[PurePosixPath]:
        paths = (
            self._persist_workspace_skip_relpaths() | self._workspace_resume_mount_skip_relpaths()
        )
        return {PurePosixPath(path.as_posix()) for path in paths}

    def _workspace_resume_mount_skip_relpaths(self) -> set[Path]:
        """A restore clears the workspace first, except for these."""
        return set(map(Path, persistence.drives_within(self.sandbox, self.state.manifest.root)))

    async def _remove_workspace_entry_on_resume(self, path: Path) -> None:
        await self.sandbox.files.remove(path.as_posix(), recursive=True, sudo=True)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            url = urlsplit(await self.sandbox.url(port))
        except PinfoldError as error:
            raise errors.ExposedPortUnavailableError(
                port=port,
                exposed_ports=self.state.exposed_ports,
                reason="backend_unavailable",
                cause=error,
            ) from error
        tls = url.scheme == "https"
        return ExposedPortEndpoint(
            host=url.hostname or "", port=url.port or (443 if tls else 80), tls=tls, query=url.query
        )

    async def _before_shutdown(self) -> None:
        self._started = False
        await self._lease.release()
        await super()._before_shutdown()

    async def _shutdown_backend(self) -> None:
        with suppress(NotFoundError):
            await self.sandbox.stop()

    async def delete(self) -> None:
        await self._before_shutdown()
        await self.sandbox.delete(missing_ok=True)
        self.state.deleted = True
