"""Holds the sandboxes and drives within a model's reach, and the tools that manage them.

The names that the model uses are keys of local tables, never looked up on the server. What it
makes gets a random prefix on the server, so no choice of name reaches someone else's resource.
"""

import asyncio
import posixpath
import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import anyio

from pinfold.model.errors import NotFoundError, PinfoldError
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.sandbox.options import SandboxOptions
from pinfold.sdk.sandbox.orphans import delete_orphan
from pinfold.sdk.storage.drives import AsyncDrive
from pinfold.sdk.storage.mounts import Mount
from pinfold.sdk.transport.client import Client
from pinfold.sdk.values import Duration
from pinfold.workspace import WorkspaceLostError, WorkspaceOptions, WorkspaceState
from pinfold.workspace.backends.sandbox import SandboxWorkspace, connect
from pinfold.workspace.missing_files import note_on_missing_files
from pinfold.workspace.tools import ToolError

_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,31}")
_DRIVES_AT = "/drives"
DEFAULT_IDLE = "30m"


class ProjectCopies(Protocol):
    """Makes and deletes sandboxes that have a copy of the user's repository. Its calls block."""

    directory: str
    """Where the copy is in each."""

    def make(self, name: str, mounts: Mapping[str, Mount]) -> None:
        """Make the sandbox, or raise and leave nothing of it."""

    def delete(self, name: str) -> None:
        """Delete the sandbox, or raise if it has work that the user has not taken."""


@dataclass(frozen=True, kw_only=True)
class Grant:
    """A grant is what the operator lets a model have. No argument of a tool can change it."""

    client: Client
    options: SandboxOptions = field(repr=False)
    """The options of each new sandbox. If they name ports, only those may have previews."""
    mounts: Mapping[str, Mount]
    """The drives in `options`. The default sandbox gets all, and others the read-only ones."""
    env: Mapping[str, str] = field(repr=False)
    """The variables of every command, in a lent sandbox too."""
    sandboxes: Sequence[str]
    """The existing sandboxes that are lent, as they are. The first is the default."""
    directory: str | None
    idle_seconds: float
    max_sandboxes: int
    max_drives: int
    drive_size: str
    on_exit: Literal["stop", "delete", "keep"]
    wait: Duration = 0
    copies: ProjectCopies | None = None
    """Makes each new sandbox, if they are to have a project. It has its own options."""


class Resources:
    """Holds the sandboxes and drives that a model was lent or has made.

    `sandbox_create` to `preview_url` are tools, and their docstrings are written for the model.
    """

    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self.default = grant.sandboxes[0] if grant.sandboxes else "main"
        self.workspaces: dict[str, SandboxWorkspace] = {}
        self.drives: dict[str, AsyncDrive] = {}
        self.prefix = f"mcp-{secrets.token_hex(5)}-"
        """The prefix of the server's names for all that the model makes."""
        self._introduced: set[str] = set()
        self._changing = asyncio.Lock()
        self._publishing = asyncio.Lock()

    async def sandbox_create(self, name: str, drives: list[str] | None = None) -> str:
        """Make another sandbox, and pass its name to other tools as `sandbox`.

        You need this only for a second one, or for drives: the default one makes itself.

        Args:
            name: Lower-case letters, digits and hyphens.
            drives: Names from drive_create, each mounted at /drives/NAME. A drive has one running
                writer at a time. `NAME:ro` reads it as its last writer left it on stopping.
        """
        async with self._changing:
            _check_new(name, [*self.workspaces, *self.grant.sandboxes], "sandbox")
            workspace = await self._create(name, drives or ())
        return f"Made sandbox {name}.\n{workspace.describe()}"

    async def sandbox_list(self) -> str:
        """List your sandboxes, with their status, working directory and drives."""
        rows = []
        for name in dict.fromkeys([self.default, *self.grant.sandboxes, *self.workspaces]):
            label = f"{name} (default)" if name == self.default else name
            rows.append(f"{label}: {await self._status(name)}")
        return "\n".join(rows)

    async def sandbox_stop(self, name: str) -> str:
        """Stop a sandbox. Its processes end, its files stay and its drives are saved and freed.

        The next tool that uses it starts it again.
        """
        await self._made(name).stop()
        return f"Stopped {name}."

    async def sandbox_delete(self, name: str) -> str:
        """Delete a sandbox that you made, with its files. Its drives are saved and stay."""
        async with self._changing:
            workspace = self._made(name)
            if copies := self.grant.copies:
                await anyio.to_thread.run_sync(copies.delete, self.prefix + name)
                await workspace.delete_checkpoints()
            else:
                await workspace.delete()
            del self.workspaces[name]
            self._introduced.discard(name)
        return f"Deleted {name}."

    async def drive_create(self, name: str) -> str:
        """Make an empty drive: storage that outlives a sandbox. Mount it with sandbox_create."""
        async with self._changing:
            _check_new(name, list(self.drives), "drive")
            if len(self.drives) >= self.grant.max_drives:
                raise ToolError(f"You may make {self.grant.max_drives} drives, and no more.")
            self.drives[name] = await AsyncDrive.get_or_create(
                self.prefix + name, max_size=self.grant.drive_size, client=self.grant.client
            )
        return f"Made drive {name}."

    async def drive_list(self) -> str:
        """List the drives that you made, and those that you were given."""
        rows = []
        for name, drive in list(self.drives.items()):
            info = await drive.refresh()
            writer = f", being written by {info.holder}" if info.holder else ""
            rows.append(f"{name}: version {info.version}, {info.size} bytes{writer}")
        for path, mount in self.grant.mounts.items():
            where = (
                "read-only in every new sandbox" if mount.read_only else "in the default sandbox"
            )
            rows.append(f"{mount.drive}: given, at {path} {where}")
        return "\n".join(rows) or "No drives."

    async def drive_delete(self, name: str) -> str:
        """Delete a drive that you made, with its files, once no sandbox mounts it."""
        async with self._changing:
            await self._drive(name).delete(missing_ok=True)
            del self.drives[name]
        return f"Deleted drive {name}."

    async def preview_url(self, port: int, sandbox: str | None = None) -> str:
        """Get a URL at which the user's browser reaches a port of a sandbox.

        Start the server with bash, detached. It may listen on localhost.
        """
        workspace = await self.workspace(sandbox)
        async with self._publishing:
            handle = await workspace.sandbox()
            if port not in handle.info.ports:
                is_lent = (sandbox or self.default) in self.grant.sandboxes
                if is_lent or self.grant.options.get("ports"):
                    allowed = ", ".join(map(str, handle.info.ports)) or "none"
                    raise ToolError(f"The ports that may have a preview here are: {allowed}.")
                await handle.update(ports=[*handle.info.ports, port])
        return await handle.url(port)

    async def workspace(self, name: str | None) -> SandboxWorkspace:
        """Connect to a sandbox by the model's name for it. The default is made at first use."""
        name = name or self.default
        if name in self.grant.sandboxes:
            # Raise if the owner has deleted it to revoke access, or the workspace would restore it.
            await AsyncSandbox.get(name, client=self.grant.client)
        elif self.grant.copies and name in self.workspaces:
            try:  # A restore would give a sandbox whose work cannot come back.
                await AsyncSandbox.get(self.prefix + name, client=self.grant.client)
            except NotFoundError:
                raise WorkspaceLostError(f"The user has deleted sandbox {name}.") from None
        if name not in self.workspaces:
            async with self._changing:
                if name in self.grant.sandboxes and name not in self.workspaces:
                    await self._connect(name, name, self.grant.directory, {})
                elif name == self.default and name not in self.workspaces:
                    await self._create(name, ())
        return self._held(name)

    async def introduction(self, name: str | None) -> str:
        """Say which files an upload to the sandbox held back, but only the first time."""
        name = name or self.default
        if name in self._introduced or not (self.grant.copies or name in self.grant.sandboxes):
            return ""
        note = await note_on_missing_files(self._held(name))
        self._introduced.add(name)
        return note

    async def keep_awake(self, workspace: SandboxWorkspace, busy_seconds: float) -> None:
        """Move the sandbox's deadline a whole idle period past the call that is about to start."""
        await workspace.sandbox()
        await keep_ahead(workspace, busy_seconds + self.grant.idle_seconds)

    async def release(self) -> list[str]:
        """Stop, delete or keep what the model made, per `on_exit`. Return the lines to print."""
        await self._changing.acquire()  # It is never released, so that nothing more is made.
        made = [each for name, each in self.workspaces.items() if name not in self.grant.sandboxes]
        lines = list(await asyncio.gather(*map(self._release_sandbox, made)))
        for drive in self.drives.values():
            try:
                if self.grant.on_exit == "delete":
                    await drive.delete(missing_ok=True)
                else:
                    lines.append(f"Drive {drive.name} is kept.")
            except PinfoldError as error:
                lines.append(f"Drive {drive.name} is left: {error.message}")
        return lines

    async def _release_sandbox(self, workspace: SandboxWorkspace) -> str:
        name = workspace.state.name
        try:
            if self.grant.on_exit == "delete":
                await workspace.delete()
                return f"Sandbox {name} is deleted."
            if self.grant.on_exit == "stop":
                await workspace.stop()
        except PinfoldError as error:
            return f"Sandbox {name} is left as it was: {error.message}"
        if self.grant.copies:
            return f"Sandbox {name} is kept. `pinfold pane apply {name}` takes its changes."
        return f"Sandbox {name} is kept. Go on in it with `pinfold mcp --sandbox {name}`."

    async def _create(self, name: str, drives: Sequence[str]) -> SandboxWorkspace:
        grant = self.grant
        if len(self.workspaces.keys() - set(grant.sandboxes)) >= grant.max_sandboxes:
            raise ToolError(f"You may make {grant.max_sandboxes} sandboxes, and no more.")
        mounts = {}
        for spec in drives:
            drive = spec.removesuffix(":ro")
            mounts[f"{_DRIVES_AT}/{drive}"] = Mount(self._drive(drive), read_only=drive != spec)
        mounts |= {
            path: mount
            for path, mount in grant.mounts.items()
            if mount.read_only or name == self.default
        }
        sandbox = self.prefix + name
        if copies := grant.copies:
            directory = posixpath.join(copies.directory, grant.directory or "")
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(copies.make, sandbox, mounts)
                try:
                    workspace = await self._connect(name, sandbox, directory, {})
                except PinfoldError:  # Left there, it would keep its name from the next try.
                    await anyio.to_thread.run_sync(copies.delete, sandbox)
                    raise
        else:
            own = {"mounts": mounts or None, "timeout": grant.idle_seconds, "wait": grant.wait}
            try:
                workspace = await self._connect(
                    name, sandbox, grant.directory, {**grant.options, **own}
                )
            except PinfoldError:
                await delete_orphan(sandbox, grant.client)
                raise
        # Say so now, since a client that kills this process never gets the lines of `release`.
        print(f"Sandbox {sandbox} is made.", file=sys.stderr, flush=True)
        return workspace

    async def _connect(
        self, name: str, sandbox: str, directory: str | None, to_create: dict[str, object]
    ) -> SandboxWorkspace:
        """Connect to a sandbox, and make it first if there are options `to_create` it with."""
        state = WorkspaceState("pinfold", name=sandbox, directory=directory)
        backend = {**to_create, "client": self.grant.client}
        options = WorkspaceOptions(create=bool(to_create), env=self.grant.env, backend=backend)
        # Unshielded, a cancelled call would leave a sandbox that nothing counts or cleans up.
        with anyio.CancelScope(shield=True):
            self.workspaces[name] = await connect(state, options)
        return self.workspaces[name]

    async def _status(self, name: str) -> str:
        if (workspace := self.workspaces.get(name)) is None:
            return "ready at first use"
        try:
            client = self.grant.client
            info = (await AsyncSandbox.get(workspace.state.name or "", client=client)).info
        except NotFoundError:
            return "gone"
        drives = f", drives at {', '.join(info.mounts)}" if info.mounts else ""
        place = f"works in {workspace.working_directory}{drives}"
        return f"{info.status}, {place}. The user knows it as {info.name}."

    def _held(self, name: str) -> SandboxWorkspace:
        if name not in self.workspaces:
            raise ToolError(f"You have no sandbox {name!r}. See sandbox_list.")
        return self.workspaces[name]

    def _made(self, name: str) -> SandboxWorkspace:
        if name in self.grant.sandboxes:
            raise ToolError(f"{name} was lent to you. Only its owner can stop or delete it.")
        return self._held(name)

    def _drive(self, name: str) -> AsyncDrive:
        if name not in self.drives:
            raise ToolError(f"You have made no drive {name!r}. See drive_list.")
        return self.drives[name]


def _check_new(name: str, taken: Sequence[str], what: str) -> None:
    if not _NAME.fullmatch(name):
        raise ToolError("A name has up to 32 lower-case letters, digits and hyphens.")
    if name in taken:
        raise ToolError(f"You already have a {what} named {name}.")
