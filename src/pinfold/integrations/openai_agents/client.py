"""Creates, finds and deletes the sandboxes of the Agents SDK's sessions."""

import uuid
from pathlib import Path
from typing import Any, final

from agents.sandbox import Manifest
from agents.sandbox.materialization import MaterializationResult
from agents.sandbox.session import (
    BaseSandboxClient,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.types import ExecResult

from pinfold.integrations.openai_agents.options import (
    NAME_PREFIX,
    SENSITIVE,
    PinfoldSandboxClientOptions,
    PinfoldSandboxSessionState,
    given,
    require_known_version,
    sandbox_options,
)
from pinfold.integrations.openai_agents.session import Session, logger, was_started
from pinfold.model.errors import InvalidRequestError, NotFoundError, SandboxStoppedError
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.orphans import delete_orphan
from pinfold.sdk.transport.client import Client

_REMEMBERED_SESSIONS = 1000


@final
class PinfoldSandboxSession(SandboxSession):
    """This is a session on a Pinfold sandbox, as the client's `create` and `resume` return it."""

    _inner: Session

    @property
    def sandbox(self) -> AsyncSandbox:
        """The sandbox, for what the Agents SDK lacks, such as the network log or a fork."""
        return self._inner.sandbox

    # The SDK's wrapper would do these three itself, with commands that only root can run.

    async def provision_manifest_accounts(self) -> None:
        await self._inner.provision_manifest_accounts()

    async def _apply_manifest(self, **options: Any) -> MaterializationResult:
        return await self._inner._apply_manifest(**options)

    async def _exec_checked_nonzero(self, *command: str | Path) -> ExecResult:
        return await self._inner._exec_checked_nonzero(*command)


@final
class PinfoldSandboxClient(BaseSandboxClient[PinfoldSandboxClientOptions | None]):
    """Gives a `SandboxAgent` its sandboxes, on the server that `client` names.

    `options` are the defaults of each session. They also supply what saved state leaves out, when
    a sandbox has to be made again: `env`, `network`, `secrets` and `source`.
    """

    backend_id = "pinfold"
    supports_default_options = True

    def __init__(
        self,
        options: PinfoldSandboxClientOptions | None = None,
        *,
        client: Client | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._defaults = options or PinfoldSandboxClientOptions()
        self._client = client or Client()
        self._instrumentation = instrumentation
        self._dependencies = dependencies
        self._withheld: dict[uuid.UUID, dict[str, Any]] = {}

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: PinfoldSandboxClientOptions | None = None,
    ) -> PinfoldSandboxSession:
        """Boot a sandbox. Starting the session fills its workspace."""
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        _refuse_mount_entries(manifest)
        options = self._defaults.model_copy(update=given(options) if options else {})
        withheld = {name: value for name, value in options if name in SENSITIVE and value}
        session_id = uuid.uuid4()
        state = PinfoldSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=manifest,
            exposed_ports=options.ports or (),
            server=self._client.url,
            sandbox_name=_new_name(),
            options=options.model_copy(update=dict.fromkeys(SENSITIVE)),
            withheld=tuple(withheld),
        )
        return await self._boot(state, withheld)

    async def resume(self, state: SandboxSessionState) -> PinfoldSandboxSession:
        """Reattach to the sandbox and resume it. If its files are gone, make a new sandbox."""
        if not isinstance(state, PinfoldSandboxSessionState):
            raise InvalidRequestError(f"This state is of the client {state.type!r}, not Pinfold's.")
        state.assert_path_grants_rebound()
        _refuse_mount_entries(state.manifest)
        sandbox = None if state.deleted else await self._find(state)
        if sandbox and await _wake(sandbox):
            ready = state.workspace_root_ready or await was_started(sandbox)
            return self._session(sandbox, state.model_copy(update={"workspace_root_ready": ready}))
        withheld = self._recall(state)
        if not state.deleted:
            logger.warning("Sandbox %s is gone, so another takes its place.", state.sandbox_name)
        if sandbox:
            await sandbox.delete(snapshots="none", missing_ok=True)
        # Use a new name, or older saved state would treat a half-restored workspace as ready.
        fresh = {"sandbox_name": _new_name(), "deleted": False, "workspace_root_ready": False}
        state = state.model_copy(update={"server": self._client.url, **fresh})
        return await self._boot(state, withheld)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Remove the sandbox and its files. Its drives, and what the session saved, stay."""
        if not isinstance(session, PinfoldSandboxSession):
            raise InvalidRequestError("This session was not made by a PinfoldSandboxClient.")
        await session._inner.delete()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        require_known_version(payload.get("version"), "The session's state")
        return self._deserialize_session_state_payload(payload, PinfoldSandboxSessionState)

    async def _boot(
        self, state: PinfoldSandboxSessionState, withheld: dict[str, Any]
    ) -> PinfoldSandboxSession:
        name, wait = state.sandbox_name, state.options.wait
        options = sandbox_options(state.options, withheld)
        try:
            sandbox = await AsyncSandbox.create(name, wait=wait, client=self._client, **options)
        except BaseException:
            await delete_orphan(name, self._client)
            raise
        if withheld:
            self._withheld[state.session_id] = withheld
            if len(self._withheld) > _REMEMBERED_SESSIONS:
                del self._withheld[next(iter(self._withheld))]
        return self._session(sandbox, state)

    def _session(
        self, sandbox: AsyncSandbox, state: PinfoldSandboxSessionState
    ) -> PinfoldSandboxSession:
        return PinfoldSandboxSession(
            Session(sandbox, state, self._client),
            instrumentation=self._instrumentation,
            dependencies=self._resolve_dependencies(),
        )

    async def _find(self, state: PinfoldSandboxSessionState) -> AsyncSandbox | None:
        name = state.sandbox_name
        try:
            return await AsyncSandbox.get(name, wait=state.options.wait, client=self._client)
        except NotFoundError:  # A proxy's 404 is another error.
            if self._client.url != state.server:
                raise InvalidRequestError(
                    f"Sandbox {name} was made on {state.server}, and {self._client.url} does not "
                    "have it. Use that server, or set `state.deleted = True` to go on without it."
                ) from None
            return None

    def _recall(self, state: PinfoldSandboxSessionState) -> dict[str, Any]:
        """Find the options that saved state left out, from this process's memory or defaults."""
        known = self._withheld.get(state.session_id) or dict(self._defaults)
        # Without its policy, say, the new sandbox might reach more than the old one could.
        if missing := [name for name in state.withheld if known.get(name) is None]:
            raise InvalidRequestError(
                f"Sandbox {state.sandbox_name} has to be made again, and saved state does not hold "
                f"its {', '.join(missing)}. Give them in PinfoldSandboxClient(options=...)."
            )
        return {name: known[name] for name in state.withheld}


async def _wake(sandbox: AsyncSandbox) -> bool:
    """Resume the sandbox. Return False if it has stopped and left no files."""
    try:
        await sandbox.resume()
    except SandboxStoppedError as error:
        if getattr(error.__cause__, "code", None) != "snapshot_not_found":
            raise
        return False
    return True


def _new_name() -> str:
    return f"{NAME_PREFIX}{uuid.uuid4().hex[:16]}"


def _refuse_mount_entries(manifest: Manifest) -> None:
    if manifest.mount_targets():
        raise InvalidRequestError(
            "A Pinfold sandbox cannot mount a bucket. Put a drive in the option `mounts` instead."
        )
