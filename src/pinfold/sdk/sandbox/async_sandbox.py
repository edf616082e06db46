"""Defines `AsyncSandbox`, where each operation on a sandbox is written. `Sandbox` wraps it."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Self, Unpack, final, get_args

from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.protocol.choices import SnapshotsToDelete
from pinfold.sdk.commands.command import DEFAULT_MAX_OUTPUT, AsyncCommand, AsyncOutput, collect
from pinfold.sdk.commands.launch import attach, command_body, detach
from pinfold.sdk.commands.results import Result
from pinfold.sdk.content import Content
from pinfold.sdk.network.ports import LOOPBACK, LocalAddress, forwarding, preview_url
from pinfold.sdk.records import SessionInfo, parse
from pinfold.sdk.sandbox.options import (
    SandboxInfo,
    SandboxOptions,
    SandboxSettings,
    options_body,
    takes_options,
)
from pinfold.sdk.sandbox.sources import FETCH_SECONDS
from pinfold.sdk.session import SANDBOXES, SESSION, SESSION_EXTRAS, SandboxLink, boot
from pinfold.sdk.storage.snapshots import AsyncSnapshot, Snapshot, find_snapshot, id_of
from pinfold.sdk.transport.api import ANSWER_TIMEOUT_SECONDS, Api, Call
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import (
    Duration,
    Json,
    Size,
    StrPath,
    expiration_ms,
    milliseconds,
    present,
    segment,
    size_in_bytes,
)

if TYPE_CHECKING:  # These are slow to import, and most programs never ask for them.
    import socket

    from pinfold.model.interpreter.records import CodeResult, Execution
    from pinfold.sdk.accounts.groups import AsyncGroups
    from pinfold.sdk.accounts.users import AsyncUsers
    from pinfold.sdk.commands.services import AsyncServices
    from pinfold.sdk.files.operations import AsyncFiles
    from pinfold.sdk.kernels import AsyncKernels
    from pinfold.sdk.network.egress import AsyncNetwork
    from pinfold.sdk.terminals.terminal import AsyncTerminals

_MOST_TAGS = 5
"""The most tags that the server filters by."""


@final
class AsyncSandbox:
    """A sandbox is a named Linux computer. A call that needs it running resumes it if need be.

    If there is nothing to resume from, that call raises `SandboxStoppedError`, which says why it
    stopped. Leaving the `async with` block of a sandbox from `create` or `fork` deletes it. One
    from `get`, `get_or_create` or `list` is never deleted for you.
    """

    def __init__(self, link: SandboxLink, *, created: bool = False, owned: bool = False) -> None:
        self._link = link
        self._created = created
        self._owned = owned
        self._kernel_ids: dict[str, str] = {}

    @staticmethod
    @takes_options
    async def create(
        name: str | None = None,
        *,
        run_entrypoint: bool = False,
        wait: Duration = 0,
        client: Client | None = None,
        **options: Unpack[SandboxOptions],
    ) -> "AsyncSandbox":
        """Create a sandbox and boot it. The server picks any omitted option, and the name too.

        If another sandbox holds one of its drives, this call and each later resume through this
        handle wait up to `wait` for it, and then raise a `ConflictError` that names the holder.

        Without `network` it has the policy of the sandbox that `snapshot` was taken of, less the
        secrets, or else the server's default. `secrets` are added to either. If `source` cannot be
        fetched, there is no sandbox, and the error's code is "source_failed".

        With `run_entrypoint`, the image's ENTRYPOINT and CMD are its service "main", for which
        `services.wait_until_ready` can wait.

        The sandbox stops after `timeout`, even if this call is cancelled before it returns.
        """
        services = [{"name": "main"}] if run_entrypoint else None
        body = present(name=name, services=services) | options_body(options)
        may_fetch = options.get("source") or options.get("engine") or options.get("pausable")
        silence = ANSWER_TIMEOUT_SECONDS + (FETCH_SECONDS if may_fetch else 0)
        path = SANDBOXES if options.get("runtime") else "/v3/sandboxes"
        return await _boot_new(Api.of(client), Call("POST", path, body=body, timeout=silence), wait)

    @staticmethod
    async def get(name: str, *, wait: Duration = 0, client: Client | None = None) -> "AsyncSandbox":
        """Find a sandbox, without resuming it. A later resume waits up to `wait` for its drives."""
        return AsyncSandbox(await SandboxLink.find(Api.of(client), name, wait=wait))

    @staticmethod
    @takes_options
    async def get_or_create(
        name: str,
        *,
        run_entrypoint: bool = False,
        wait: Duration = 0,
        client: Client | None = None,
        **options: Unpack[SandboxOptions],
    ) -> "AsyncSandbox":
        """Find a sandbox, or else create it. The options are ignored if it exists.

        Callers that race get the same sandbox, and `created` is true for just one of them.
        """
        backoff = Api.of(client).backoff()
        while True:
            with suppress(NotFoundError):
                found = await AsyncSandbox.get(name, wait=wait, client=client)
                # A pending create may yet fail. Ours waits for it, and goes ahead if it does.
                if found.info.status != "pending":
                    return found
            try:
                sandbox = await AsyncSandbox.create(
                    name, run_entrypoint=run_entrypoint, wait=wait, client=client, **options
                )
            except InvalidRequestError as error:
                if error.code != "name_taken":
                    raise
                await backoff.wait_or_raise(error)
            else:
                return AsyncSandbox(sandbox._link, created=True)

    @staticmethod
    async def list(
        *,
        prefix: str | None = None,
        tags: Mapping[str, str] | None = None,
        client: Client | None = None,
    ) -> AsyncGenerator["AsyncSandbox", None]:
        """List the sandboxes that have all of `tags`: newest first, or by name given a `prefix`."""
        api, wanted = Api.of(client), dict(tags or {}).items()
        query: dict[str, object] = {
            "tags": [f"{key}:{value}" for key, value in wanted][:_MOST_TAGS]
        }
        if prefix:
            query |= {"namePrefix": prefix, "sortBy": "name", "sortOrder": "asc"}
        async for raw in api.pages(SANDBOXES, "sandboxes", query):
            if wanted <= raw.get("tags", {}).items():
                yield AsyncSandbox(SandboxLink(api, raw))

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.name} {self.info.status}>"

    @property
    def name(self) -> str:
        return self._link.name

    @property
    def info(self) -> SandboxInfo:
        """The sandbox's description, as of the last answer from the server."""
        return parse(SandboxInfo, self._link.raw)

    @property
    def created(self) -> bool:
        """Whether the call that gave this handle also made the sandbox."""
        return self._created

    @property
    def files(self) -> "AsyncFiles":
        """Reads, writes and copies its files."""
        from pinfold.sdk.files.operations import AsyncFiles

        return AsyncFiles(self._link)

    @property
    def network(self) -> "AsyncNetwork":
        """Changes its network policy, and reads its log of connections."""
        from pinfold.sdk.network.egress import AsyncNetwork

        return AsyncNetwork(self._link)

    @property
    def terminals(self) -> "AsyncTerminals":
        """Starts and finds its terminals."""
        from pinfold.sdk.terminals.terminal import AsyncTerminals

        return AsyncTerminals(self._link)

    @property
    def services(self) -> "AsyncServices":
        """Manages the commands that start with each of its sessions."""
        from pinfold.sdk.commands.services import AsyncServices

        return AsyncServices(self._link)

    @property
    def kernels(self) -> "AsyncKernels":
        """Restarts, interrupts and stops the kernels of `run_code`."""
        from pinfold.sdk.kernels import AsyncKernels

        return AsyncKernels(self._link, self._kernel_ids)

    @property
    def users(self) -> "AsyncUsers":
        """Manages its Linux users."""
        from pinfold.sdk.accounts.users import AsyncUsers

        return AsyncUsers(self._link)

    @property
    def groups(self) -> "AsyncGroups":
        """Manages the groups of its users."""
        from pinfold.sdk.accounts.groups import AsyncGroups

        return AsyncGroups(self._link)

    def as_user(self, name: str) -> "AsyncSandbox":
        """Return a handle whose commands, files and terminals are those of the user `name`."""
        return AsyncSandbox(self._link.for_user(name))

    async def run(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
        check: bool = False,
        max_output: Size = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Run a command to its end, and return its exit code and output.

        `argv` is a list that no shell reads, or with `shell` a string for `sh -c`. `env` adds
        variables, and `sudo` runs it as root. `timeout` kills all that the command started, which
        gives 137. `pty` is true or `(cols, rows)`, and makes all output stdout. With `check`, a
        failure raises `CommandFailedError`. The command is killed if this call is interrupted, or
        raises `OutputLimitError` because the two streams together passed `max_output`.

        `stdin` is bytes, text, a file or an iterable, which may be async in the async client. To
        pass on your own, give `sys.stdin.buffer.raw`: a thread reads the file, and Python aborts at
        exit if that thread is still blocked in the buffered `sys.stdin.buffer`.

        A sandbox with the default timeout lasts as long as the command. If the sandbox stops
        first, this raises `CommandInterruptedError`, which holds the output.
        """
        limit = size_in_bytes(max_output)
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        async with attach(self._link, body, stdin) as output:
            return await collect(output, check=check, limit=limit)

    def stream(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        stdin: Content | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> AbstractAsyncContextManager[AsyncOutput]:
        """Start a command as `run` does, in a block that gives output of any size as it comes.

        If the block ends before the command does, the command is killed.
        """
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return attach(self._link, body, stdin)

    async def start(
        self,
        argv: Sequence[str],
        *,
        shell: bool = False,
        open_stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        sudo: bool = False,
        timeout: Duration | None = None,
        pty: bool | tuple[int, int] = False,
        idempotency_key: str | None = None,
    ) -> AsyncCommand:
        """Start a command as `run` does, and return at once. It outlives this process.

        With `open_stdin`, the command's `write_stdin` feeds it. If a command of this sandbox
        already has the `idempotency_key`, that one is returned, and nothing starts.
        """
        body = command_body(
            argv, shell=shell, env=env, cwd=cwd, sudo=sudo, timeout=timeout, pty=pty
        )
        return await detach(self._link, body, open_stdin=open_stdin, key=idempotency_key)

    async def run_code(
        self,
        code: str,
        *,
        kernel: str = "default",
        env: Mapping[str, str] | None = None,
        timeout: Duration | None = "5m",
        on_stdout: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        on_result: "Callable[[CodeResult], object] | None" = None,
    ) -> "Execution":
        """Run Python in a Jupyter kernel, which keeps its variables from call to call.

        The kernel starts on first use, and runs one call at a time. `env` adds variables for this
        call alone. The callbacks get output as it comes, and may be async in the async client.

        The code is interrupted after `timeout`, which includes the wait for its turn, or if this
        call is cancelled. The kernel is killed only if it has not obeyed ten seconds later. An
        exception in the code is no error of this call: look at `status`, `error` and `state_lost`.
        Raises `KernelError` if no kernel starts, and `CommandInterruptedError` as `run` does.
        """
        callbacks = {"stdout": on_stdout, "stderr": on_stderr, "result": on_result}
        return await self.kernels._run(kernel, code, env or {}, timeout, callbacks)

    async def get_command(self, command_id: str, *, session_id: str | None = None) -> AsyncCommand:
        """Reattach to a command of the latest session, or of the one named."""
        path = f"{await self._session_path(session_id)}/cmd/{segment(command_id)}"
        answer = await self._link.api.json(Call("GET", path))
        return AsyncCommand(self._link.api, answer["command"])

    async def commands(
        self, *, session_id: str | None = None
    ) -> AsyncGenerator[AsyncCommand, None]:
        """List the commands of the latest session, or of the one named, newest first."""
        path = f"{await self._session_path(session_id)}/cmd"
        async for raw in self._link.api.pages(path, "commands", {}):
            yield AsyncCommand(self._link.api, raw)

    async def url(self, port: int, *, expiration: Duration | None = None) -> str:
        """Return the preview URL of one of its `ports`.

        If previews are private, it ends in a new token, which lasts for `expiration` (a day). A
        client that keeps no cookies should send that token as `X-Pinfold-Preview-Token`.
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

        `port` need not be exposed, and whoever can connect to the local port needs no token. A
        connection that fails is reset, and `on_error` is told why, in another thread. Those still
        open at the end of the block are reset too.
        """
        return forwarding(self._link, port, LocalAddress(local_host, local_port), on_error)

    def ssh_socket(self) -> "AbstractAsyncContextManager[socket.socket]":
        """Give the block a socket that is connected to an OpenSSH server in the sandbox.

        Hand it to an SSH library, and log in as `_default` with an empty password or none. You are
        then this handle's user. Skip the check of the host key, which is new each time. The sandbox
        is resumed if need be, and kept alive during the block.
        """
        from pinfold.sdk.network.ssh import ssh_socket

        return ssh_socket(self._link)

    async def sessions(self) -> AsyncGenerator[SessionInfo, None]:
        """List each boot of this sandbox, newest first."""
        path = f"{SANDBOXES}/sessions"
        async for raw in self._link.api.pages(path, "sessions", {"name": self.name}):
            yield parse(SessionInfo, raw)

    async def refresh(self) -> SandboxInfo:
        """Fetch `info` again."""
        await self._link.refresh()
        return self.info

    @takes_options
    async def update(
        self, *, merge_env: bool = False, **settings: Unpack[SandboxSettings]
    ) -> SandboxInfo:
        """Replace the settings given. With `merge_env`, `env` is added to its variables instead.

        Resources, `timeout`, `env` and `mounts` wait for the next session. `network` applies at
        once, and drops the earlier secrets. `secrets` without it are added to them.
        """
        await self._link.patch(options_body(settings) | present(mergeEnv=merge_env or None))
        return self.info

    async def extend_timeout(self, duration: Duration) -> SessionInfo:
        """Extend the session's timeout by `duration`, first resuming the sandbox if need be."""
        body = {"duration": milliseconds(duration, "duration")}
        answer = await self._link.json(Call("POST", f"{SESSION}/extend-timeout", body=body))
        self._link.raw = {**self._link.raw, "expiresAt": answer["session"].get("expiresAt")}
        return parse(SessionInfo, answer["session"])

    async def resume(self, *, wait: Duration | None = None) -> SessionInfo:
        """Boot a session from the current snapshot, unless one is running.

        `wait` is how long to wait for a drive that another sandbox holds, by default this handle's.
        """
        return await self._link.resume(self._link.wait if wait is None else wait)

    async def snapshot(
        self,
        *,
        stop: bool = False,
        expiration: Duration | None = None,
        label: str | None = None,
        with_memory: bool = False,
    ) -> AsyncSnapshot:
        """Save the current files, but not the drives. The sandbox runs on unless `stop` is true.

        The snapshot outlives the sandbox, until it goes unused for `expiration`, which may be
        "never". `label` is any text, by which you can find it in a list.

        `with_memory` saves a pausable sandbox's processes too. They carry on in each sandbox that
        is created from the snapshot, or rolled back to it.
        """
        body = present(stop=stop, expiration=expiration_ms(expiration, "expiration"), label=label)
        body |= present(withMemory=with_memory or None)
        answer = await self._link.json(Call("POST", f"{SESSION}/snapshot", body=body))
        self._link.raw = {
            **self._link.raw,
            "currentSnapshotId": answer["snapshot"]["id"],
            "status": answer["session"]["status"],
            "pinfoldPaused": stop and with_memory,
            "pinfoldStopReason": answer["session"].get("pinfoldStopReason"),
            "expiresAt": answer["session"].get("expiresAt"),
        }
        return AsyncSnapshot(self._link.api, answer["snapshot"])

    async def rollback(self, snapshot: Snapshot | AsyncSnapshot | str) -> AsyncSnapshot | None:
        """Stop the sandbox, and have it resume from `snapshot`. Drives are not rolled back.

        Returns a snapshot of the files that it had, if any: roll back to that to undo this.
        """
        link, target = self._link, {"currentSnapshotId": id_of(snapshot)}
        session = await link.refresh()
        before = self.info
        if session.stopped_at:
            await link.patch(target)
            return await find_snapshot(link.api, before.snapshot_id) if before.snapshot_id else None

        # Turn on `persistent` so that the stop saves the present files. If this process dies before
        # it turns that off again, the sandbox merely saves files that it need not.
        await link.patch({**target, "persistent": True})
        try:
            saved = (await self._stop(session.id)).get("snapshot")
        finally:
            if not before.persistent:
                with link.api.backend.shielded():
                    await link.patch({"persistent": False})
        return AsyncSnapshot(link.api, saved) if saved else None

    @takes_options
    async def fork(
        self,
        name: str | None = None,
        *,
        live: bool = True,
        with_memory: bool = False,
        wait: Duration = 0,
        **settings: Unpack[SandboxSettings],
    ) -> "AsyncSandbox":
        """Boot a new sandbox with a copy of this one's files and, `with_memory`, its processes.

        A running sandbox gives its files as they are now, or without `live` its current snapshot.
        The fork has the same settings, less the mounts, except for those given here.
        It has the same secrets too, unless `network` is given.

        `with_memory` needs a pausable sandbox that runs or is paused, and keeps read-only mounts.
        """
        if with_memory and not live:
            raise InvalidRequestError("with_memory copies the sandbox as it is, so it needs live.")
        body = present(name=name, live=live, withMemory=with_memory or None)
        body |= options_body(settings)
        session = await self._link.refresh()
        # The server would fork the bare image, with none of the sandbox's files.
        if self.info.snapshot_id is None and (session.stopped_at or not live):
            what = "has stopped and left no files" if session.stopped_at else "has no snapshot"
            raise InvalidRequestError(f"Sandbox {self.name} {what} to fork.")
        call = Call("POST", f"{self._link.path}/fork", body=body)
        return await _boot_new(self._link.api, call, wait)

    async def pause(self) -> SessionInfo:
        """Stop a pausable sandbox with its processes saved. Any call resumes it, and they carry on.

        If they cannot be saved, this raises `ConflictError`, and the sandbox runs on. A call that
        is waiting for one of its commands raises `SandboxPausedError`.
        """
        await self._link.refresh()
        call = Call("POST", f"{SESSION_EXTRAS}/pause", body={}, idempotent=True)
        return parse(SessionInfo, (await self._link.change(self._link.in_session(call)))["session"])

    async def stop(self) -> SessionInfo:
        """End every process of the sandbox, whether it is running or paused."""
        answer = await self._stop((await self._link.refresh()).id)
        return parse(SessionInfo, answer["session"])

    async def delete(
        self, *, snapshots: SnapshotsToDelete = "automatic", missing_ok: bool = False
    ) -> None:
        """Stop the sandbox, which commits its drives, and remove it.

        `snapshots` says which of its snapshots to delete too: the "automatic" ones from its stops,
        "all" or "none". One that another sandbox would resume from always stays.
        """
        if snapshots not in get_args(SnapshotsToDelete):
            raise InvalidRequestError(
                f"snapshots is 'automatic', 'all' or 'none', not {snapshots!r}."
            )
        query = {
            "deleteOrphanSnapshots": snapshots == "all",
            "deleteAutomaticSnapshots": snapshots == "automatic",
        }
        try:
            await self._link.change(Call("DELETE", self._link.path, query, idempotent=missing_ok))
        except NotFoundError:
            if not missing_ok:
                raise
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

    async def _session_path(self, session_id: str | None) -> str:
        # Someone else may have resumed the sandbox since this handle was last refreshed.
        return SESSION.format(session=segment(session_id or (await self._link.refresh()).id))

    async def _stop(self, session_id: str) -> Json:
        path = f"{await self._session_path(session_id)}/stop"
        return await self._link.change(Call("POST", path, body={}, idempotent=True))


async def _boot_new(api: Api, call: Call, wait: Duration) -> AsyncSandbox:
    """Send a call that makes a sandbox, and return a handle whose block will delete it."""
    link = SandboxLink(api, (await boot(api, call, wait))["sandbox"], wait=wait)
    return AsyncSandbox(link, created=True, owned=True)
