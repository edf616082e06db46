"""Defines `SandboxWorkspace`, and the sandbox backend's `connect`."""

import asyncio
import posixpath
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pinfold.model.errors import InvalidRequestError, NotFoundError, SandboxStoppedError
from pinfold.sdk.commands.command import SIGKILL, AsyncCommand
from pinfold.sdk.files.operations import FileInfo as SandboxFileInfo
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.orphans import delete_orphan
from pinfold.sdk.storage.snapshots import AsyncSnapshot
from pinfold.workspace.backends import common
from pinfold.workspace.backends.checkout import check_out
from pinfold.workspace.backends.sandbox import provision
from pinfold.workspace.backends.sandbox.checkpoints import (
    SandboxCheckpoints,
    has_only_paused,
    with_processes_told,
)
from pinfold.workspace.backends.sandbox.commands import find_command, result_of
from pinfold.workspace.interface import MAX_OUTPUT, MAX_READ, Workspace, WorkspaceOptions
from pinfold.workspace.records import CommandResult, FileInfo, FileKind, Notice, WorkspaceState

_KEPT_CHECKPOINTS = 2  # The caller may die before it saves the state that names the newest.
_KEPT_HANDLES = 256
_HOSTS_NAMED = 40
_KINDS: dict[str, FileKind] = {"file": "file", "directory": "directory", "symlink": "symlink"}
_REVERTED = Notice(
    "restarted",
    "The workspace stopped without saving, and has been started again from its last snapshot. "
    "Later changes to files are lost, and every process is gone.",
)
_REBOOTED = Notice(
    "restarted",
    f"{common.RESTARTED.message} If it crashed, what commands wrote in its last seconds "
    "may be lost.",
)


async def connect(state: WorkspaceState, options: WorkspaceOptions) -> "SandboxWorkspace":
    if state.data:
        workspace = SandboxWorkspace(state, options)
        await workspace.sandbox()
        return workspace

    name = state.name or f"workspace-{uuid.uuid4().hex[:12]}"
    try:
        return await _first_connection(replace(state, name=name), options, not state.name)
    except BaseException:
        if not state.name:  # The caller never learns the name, so nobody else can delete it.
            await delete_orphan(name, options.backend.get("client"))
        raise


def checkpoints_of(state: WorkspaceState, options: WorkspaceOptions) -> SandboxCheckpoints:
    return SandboxWorkspace(state, options).checkpoints


async def _first_connection(
    state: WorkspaceState, options: WorkspaceOptions, is_unnamed: bool
) -> "SandboxWorkspace":
    sandbox = await provision.first_sandbox(state, options, create=options.create or is_unnamed)
    session = await sandbox.resume()
    data = {"identity": provision.identity(sandbox.info), "session": session.id}
    state = replace(provision.with_directory(state, session.cwd), data=data)
    workspace = SandboxWorkspace(state, options)
    try:
        await workspace._prepare_directory(is_new=sandbox.created)
    except (InvalidRequestError, NotFoundError):
        if sandbox.created:
            await sandbox.delete(missing_ok=True)
        raise
    return workspace


class SandboxWorkspace(Workspace):
    """This workspace is a sandbox. Each call first wakes it, or restores it if it was lost."""

    isolated = True

    def __init__(self, state: WorkspaceState, options: WorkspaceOptions) -> None:
        super().__init__(state, options)
        self._client = options.backend.get("client")
        self._sudo = options.user == "root"
        self._latest: AsyncSandbox | None = None
        self._waking, self._saving = asyncio.Lock(), asyncio.Lock()
        self._may_have_unlisted = True
        """Whether a checkpoint may exist that the state does not name, as after a kill."""
        self._started: dict[str, AsyncCommand] = {}

    @property
    def expires_at(self) -> float | None:
        info = self._latest and self._latest.info
        running = info and info.status == "running"
        return info.expires_at.timestamp() if info and running and info.expires_at else None

    @property
    def preview_urls(self) -> Mapping[int, str]:
        routes = self._latest.info.raw.get("routes", ()) if self._latest else ()
        return {route["port"]: route["url"] for route in routes}

    @property
    def checkpoints(self) -> SandboxCheckpoints:
        return SandboxCheckpoints(self, self.sandbox, self._own)

    def describe(self) -> str:
        settings = self.state.data["settings"]
        facts = [
            "You work in an isolated Linux sandbox. If it stops, its files are kept and its "
            "processes end.",
            _describe_network(settings["network"]),
        ]
        if settings["mounts"]:
            facts.append(f"Drives, which outlive it, are at: {', '.join(settings['mounts'])}")
        if settings["ports"] and settings["private_previews"]:
            facts.append("Its preview URLs are private: a browser needs a token for them.")
        return common.description(self, *facts)

    async def sandbox(self) -> AsyncSandbox:
        """Return the running sandbox, after waking or restoring it if need be."""
        async with self._waking:
            sandbox = await self._lookup() or await provision.restore(self.state, self.options)
            info = sandbox.info
            is_replacement = provision.identity(info) != self.state.data["identity"]
            if not provision.is_workspace_sandbox(info, self.state):
                raise provision.lost(self.state, "another sandbox has its name now")
            if info.status != "running":
                try:
                    await sandbox.resume()
                except SandboxStoppedError as error:
                    raise provision.lost(self.state, "left no files to resume from") from error
            info, notice, self._latest = sandbox.info, None, sandbox
            if is_replacement:
                await provision.restore_services(sandbox, self.options)
                notice = provision.restored_notice(info, self.state)
                notice = await with_processes_told(sandbox, notice)
            elif info.session_id != (known := self.state.data["session"]) and not (
                info.pausable and await has_only_paused(sandbox, since=known)
            ):
                kept = _REBOOTED if info.engine == "microvm" else common.RESTARTED
                notice = kept if info.persistent else _REVERTED
            data = {
                **self.state.data,
                "identity": provision.identity(info),
                "session": info.session_id,
                "saved": info.snapshot_id,
                "settings": provision.settings_to_remember(info),
            }
        await self._record(notice, data=data)
        if is_replacement and not await sandbox.files.exists(self.working_directory):
            await self._prepare_directory(is_new=True)
        user = self.options.user
        return sandbox.as_user(user) if user and not self._sudo else sandbox

    async def read_file(self, path: str, *, max_size: int = MAX_READ) -> bytes:
        sandbox = await self.sandbox()
        return await sandbox.files.read_bytes(
            self.resolve(path), sudo=self._sudo, max_size=max_size
        )

    async def write_file(self, path: str, data: bytes) -> None:
        await (await self.sandbox()).files.write(self.resolve(path), data, sudo=self._sudo)

    async def stat(self, path: str) -> FileInfo:
        try:
            entry = await (await self.sandbox()).files.stat(self.resolve(path), sudo=self._sudo)
        except InvalidRequestError as error:
            if error.details.get("errno") == "ENOTDIR":
                raise NotFoundError(error.message) from None
            raise
        return _file_info(entry)

    async def mkdir(self, path: str) -> None:
        await (await self.sandbox()).files.mkdir(self.resolve(path), sudo=self._sudo)

    async def list_directory(self, path: str = ".") -> list[FileInfo]:
        entries = await (await self.sandbox()).files.list(self.resolve(path), sudo=self._sudo)
        return [_file_info(entry) for entry in entries]

    async def wait(
        self, command_id: str, *, timeout: float | None = None, max_output: int = MAX_OUTPUT
    ) -> CommandResult:
        return await result_of(await self._command(command_id), timeout, max_output)

    async def kill(self, command_id: str) -> None:
        command = await self._command(command_id)
        with suppress(NotFoundError):
            if (await command.refresh()).exit_code is None:
                await command.kill(SIGKILL, scope="all")

    async def checkpoint(self) -> str:
        return await self._snapshot(await self.sandbox(), stop=False)

    async def delete(self) -> None:
        if sandbox := await self._own():
            await sandbox.delete(missing_ok=True)
        self._latest = None
        self._watch_deadline()
        await self.delete_checkpoints()

    async def delete_checkpoints(self) -> None:
        """Delete the workspace's checkpoints, each as soon as no sandbox would resume from it."""
        known = [each.id for each in await self.checkpoints.existing()]
        known += self.state.data.get("checkpoints", ())
        await self.checkpoints.discard({*known, *await self._labelled_snapshots()})

    async def _start(
        self, command: str, token: str, cwd: str, env: Mapping[str, str], timeout: float | None
    ) -> str:
        sandbox = await self.sandbox()
        started = await sandbox.start(
            common.shell_argv(command, token),
            env={**common.preview_variables(self.preview_urls), **env},
            cwd=cwd,
            sudo=self._sudo,
            timeout=timeout,
            idempotency_key=token,
        )
        self._started[started.id] = started
        if len(self._started) > _KEPT_HANDLES:
            del self._started[next(iter(self._started))]
        return started.id

    async def _find(self, token: str) -> str | None:
        if sandbox := await self._own():
            async for command in sandbox.commands():
                if token in command.info.argv:
                    return command.id
        return None

    async def _is_awake(self) -> bool:
        self._latest = await self._own()
        return self._latest is not None and self._latest.info.status == "running"

    async def _stop(self) -> None:
        if sandbox := self._latest:
            if sandbox.info.persistent:
                await sandbox.stop()
            else:
                await self._snapshot(sandbox, stop=True)
            await self._record(data={**self.state.data, "saved": sandbox.info.snapshot_id})

    async def _extend(self, seconds: float) -> None:
        self._latest = await self.sandbox()
        await self._latest.extend_timeout(seconds)

    async def _prepare_directory(self, *, is_new: bool) -> None:
        if is_new or self.state.source:
            await self.mkdir(self.working_directory)
        elif (await self.stat(self.working_directory)).kind != "directory":
            raise InvalidRequestError(f"{self.working_directory} is not a directory.")
        await check_out(self, is_new=is_new)

    async def _lookup(self) -> AsyncSandbox | None:
        wait = self.options.backend.get("wait", 0)
        try:
            return await AsyncSandbox.get(self.state.name or "", wait=wait, client=self._client)
        except NotFoundError:
            return None

    async def _own(self) -> AsyncSandbox | None:
        """Look the sandbox up without waking it. Return None if it is gone or its name reused."""
        sandbox = await self._lookup()
        is_ours = sandbox and provision.is_workspace_sandbox(sandbox.info, self.state)
        return sandbox if is_ours else None

    async def _command(self, command_id: str) -> AsyncCommand:
        if command := self._started.get(command_id):
            return command
        return await find_command(await self._own() or await self.sandbox(), command_id)

    async def _snapshot(self, sandbox: AsyncSandbox, *, stop: bool) -> str:
        """Take a checkpoint, and delete all but the latest few."""
        async with self._saving:
            earlier = self.state.data.get("checkpoints", ())
            unlisted = await self._labelled_snapshots() if self._may_have_unlisted else []
            if "label" not in self.state.data:  # Saved first, so no checkpoint goes astray.
                label = f"checkpoint-{uuid.uuid4().hex[:12]}"
                await self._record(data={**self.state.data, "label": label})
            if not stop:
                ours = [*earlier, *unlisted]
                await provision.require_room_for_snapshot(sandbox.info, ours, self._client)
            self._may_have_unlisted = True
            snapshot = await sandbox.snapshot(stop=stop, label=self.state.data["label"])
            kept = [snapshot.id, *earlier][:_KEPT_CHECKPOINTS]
            # The previous checkpoint is kept, since the caller's saved state still names it.
            await self.checkpoints.discard({*earlier, *unlisted} - {*kept})
            data = {**self.state.data, "saved": snapshot.id, "checkpoints": kept}
            await self._record(snapshot_id=snapshot.id, data=data)
            self._may_have_unlisted = False
            return snapshot.id

    async def _labelled_snapshots(self) -> list[str]:
        if not (label := self.state.data.get("label")):
            return []
        snapshots = AsyncSnapshot.list(sandbox=self.state.name, client=self._client)
        return [each.id async for each in snapshots if each.info.label == label]


def _describe_network(policy: Mapping[str, Any]) -> str:
    """List the allowed hosts, so that the model does not take a denial for a transient error."""
    hosts = [*policy.get("allowedDomains", ()), *policy.get("allowedCIDRs", ())]
    if policy.get("mode") == "allow-all" or "*" in hosts or len(hosts) > _HOSTS_NAMED:
        return "Its network may be restricted, which you cannot change."
    return (
        f"On the network it reaches {'only ' + ', '.join(hosts) if hosts else 'nothing'}. "
        "You cannot change that: if you need another host, tell the user."
    )


def _file_info(entry: SandboxFileInfo) -> FileInfo:
    name, kind = posixpath.basename(entry.name), _KINDS.get(entry.type, "other")
    return FileInfo(name, kind, entry.size, entry.mode, entry.modified_at.timestamp())
