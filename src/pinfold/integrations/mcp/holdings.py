"""The sandboxes and drives within a model's reach: those it was given, and those it made.

The model's names are keys of these tables, and are never looked up on the server. What it makes
has a random prefix there, so it cannot arrive at another's by choosing the same name.
"""

import asyncio
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress

import anyio

from pinfold.integrations.mcp.grant import Grant
from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sandbox import AsyncSandbox
from pinfold.sdk.storage.drives import AsyncDrive
from pinfold.sdk.storage.mounts import Mount
from pinfold.workspace import WorkspaceOptions, WorkspaceState
from pinfold.workspace.backends.sandbox import SandboxWorkspace, connect
from pinfold.workspace.deadline import keep_ahead
from pinfold.workspace.tools import ToolError

_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,31}")
_DRIVES_AT = "/drives"


class Holdings:
    def __init__(self, grant: Grant) -> None:
        self.grant = grant
        self.default = grant.sandboxes[0] if grant.sandboxes else "main"
        self.workspaces: dict[str, SandboxWorkspace] = {}
        self.drives: dict[str, AsyncDrive] = {}
        self.prefix = f"mcp-{secrets.token_hex(5)}-"
        """What the names of all that the model makes start with, on the server."""
        self._changing = asyncio.Lock()

    async def workspace(self, name: str | None) -> SandboxWorkspace:
        """The default one is made when it is first needed."""
        name = name or self.default
        if name in self.grant.sandboxes:
            # Its owner may delete it to take it back, and a workspace would restore it.
            await AsyncSandbox.get(name, client=self.grant.client)
        if name not in self.workspaces:
            async with self._changing:
                if name in self.grant.sandboxes and name not in self.workspaces:
                    await self._connect(name, name, {"client": self.grant.client})
                elif name == self.default and name not in self.workspaces:
                    await self._create(name, ())
        return self._held(name)

    async def create_sandbox(self, name: str, drives: Sequence[str]) -> SandboxWorkspace:
        async with self._changing:
            _check_new(name, [*self.workspaces, *self.grant.sandboxes], "sandbox")
            return await self._create(name, drives)

    async def stop_sandbox(self, name: str) -> None:
        await self._made(name).stop()

    async def delete_sandbox(self, name: str) -> None:
        async with self._changing:
            await self._made(name).delete()
            del self.workspaces[name]

    async def create_drive(self, name: str) -> None:
        async with self._changing:
            _check_new(name, list(self.drives), "drive")
            if len(self.drives) >= self.grant.max_drives:
                raise ToolError(f"You may make {self.grant.max_drives} drives, and no more.")
            self.drives[name] = await AsyncDrive.get_or_create(
                self.prefix + name, max_size=self.grant.drive_size, client=self.grant.client
            )

    async def delete_drive(self, name: str) -> None:
        async with self._changing:
            await self._drive(name).delete(missing_ok=True)
            del self.drives[name]

    async def keep_awake(self, workspace: SandboxWorkspace, busy_seconds: float) -> None:
        """Put its deadline a whole idle period past the call that is about to be made."""
        await workspace.sandbox()
        await keep_ahead(workspace, busy_seconds + self.grant.idle_seconds)

    async def release(self) -> list[str]:
        """Do what `on_exit` says to all that the model made. Returns lines for the operator."""
        await self._changing.acquire()  # For good: nothing is made from here on.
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
        backend = {
            **grant.settings,
            "client": grant.client,
            "mounts": mounts or None,
            "ports": grant.ports or None,
            "timeout": grant.idle_seconds,
        }
        sandbox = self.prefix + name
        try:
            workspace = await self._connect(name, sandbox, backend)
        except PinfoldError:
            # It may have been made all the same, and nothing would count it or clean it up.
            with anyio.CancelScope(shield=True), suppress(PinfoldError):
                await (await AsyncSandbox.get(sandbox, client=grant.client)).delete()
            raise
        # Now, since a client that kills this process never gets the lines of `release`.
        print(f"Sandbox {sandbox} is made.", file=sys.stderr, flush=True)
        return workspace

    async def _connect(
        self, name: str, sandbox: str, backend: dict[str, object]
    ) -> SandboxWorkspace:
        state = WorkspaceState("pinfold", name=sandbox, directory=self.grant.directory)
        create = name not in self.grant.sandboxes
        options = WorkspaceOptions(create=create, env=self.grant.env, backend=backend)
        # Shielded, or a cancelled call would leave a sandbox that nothing counts or cleans up.
        with anyio.CancelScope(shield=True):
            self.workspaces[name] = await connect(state, options)
        return self.workspaces[name]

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
