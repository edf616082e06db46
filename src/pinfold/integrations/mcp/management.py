"""The tools for sandboxes, drives and previews. Their docstrings are for the model."""

import asyncio

from pinfold.integrations.mcp.holdings import Holdings
from pinfold.model.errors import NotFoundError
from pinfold.sdk.sandbox.sandbox import AsyncSandbox
from pinfold.workspace.tools import ToolError


class Management:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._publishing = asyncio.Lock()

    async def sandbox_create(self, name: str, drives: list[str] | None = None) -> str:
        """Make another sandbox, and pass its name to other tools as `sandbox`.

        You need this only for a second one, or for drives: the default one makes itself.

        Args:
            name: Lower-case letters, digits and hyphens.
            drives: Names from drive_create, each mounted at /drives/NAME. A drive has one running
                writer at a time. `NAME:ro` reads it as its last writer left it on stopping.
        """
        workspace = await self._holdings.create_sandbox(name, drives or ())
        return f"Made sandbox {name}.\n{workspace.describe()}"

    async def sandbox_list(self) -> str:
        """List your sandboxes, with their status, working directory and drives."""
        holdings, rows = self._holdings, []
        for name in dict.fromkeys(
            [holdings.default, *holdings.grant.sandboxes, *holdings.workspaces]
        ):
            label = f"{name} (default)" if name == holdings.default else name
            rows.append(f"{label}: {await self._status(name)}")
        return "\n".join(rows)

    async def sandbox_stop(self, name: str) -> str:
        """Stop a sandbox. Its processes end, its files stay and its drives are saved and freed.

        The next tool that uses it starts it again.
        """
        await self._holdings.stop_sandbox(name)
        return f"Stopped {name}."

    async def sandbox_delete(self, name: str) -> str:
        """Delete a sandbox that you made, with its files. Its drives are saved and stay."""
        await self._holdings.delete_sandbox(name)
        return f"Deleted {name}."

    async def drive_create(self, name: str) -> str:
        """Make an empty drive: storage that outlives a sandbox. Mount it with sandbox_create."""
        await self._holdings.create_drive(name)
        return f"Made drive {name}."

    async def drive_list(self) -> str:
        """List the drives that you made, and those that you were given."""
        rows = []
        for name, drive in list(self._holdings.drives.items()):
            info = await drive.refresh()
            writer = f", being written by {info.holder}" if info.holder else ""
            rows.append(f"{name}: version {info.version}, {info.size} bytes{writer}")
        for path, mount in self._holdings.grant.mounts.items():
            where = (
                "read-only in every new sandbox" if mount.read_only else "in the default sandbox"
            )
            rows.append(f"{mount.drive}: given, at {path} {where}")
        return "\n".join(rows) or "No drives."

    async def drive_delete(self, name: str) -> str:
        """Delete a drive that you made, with its files, once no sandbox mounts it."""
        await self._holdings.delete_drive(name)
        return f"Deleted drive {name}."

    async def preview_url(self, port: int, sandbox: str | None = None) -> str:
        """Get a URL at which the user's browser reaches a port of a sandbox.

        Start the server with bash, detached. It may listen on localhost.
        """
        holdings = self._holdings
        workspace = await holdings.workspace(sandbox)
        async with self._publishing:
            handle = await workspace.sandbox()
            if port not in handle.info.ports:
                if (
                    holdings.grant.ports
                    or (sandbox or holdings.default) in holdings.grant.sandboxes
                ):
                    allowed = ", ".join(map(str, handle.info.ports)) or "none"
                    raise ToolError(f"The ports that may have a preview here are: {allowed}.")
                await handle.update(ports=[*handle.info.ports, port])
        return await handle.url(port)

    async def _status(self, name: str) -> str:
        if (workspace := self._holdings.workspaces.get(name)) is None:
            return "ready at first use"
        try:
            client = self._holdings.grant.client
            info = (await AsyncSandbox.get(workspace.state.name or "", client=client)).info
        except NotFoundError:
            return "gone"
        drives = f", drives at {', '.join(info.mounts)}" if info.mounts else ""
        place = f"works in {workspace.working_directory}{drives}"
        return f"{info.status}, {place}. The user knows it as {info.name}."
