"""Saves and restores a workspace: as a tar, or as a reference to a snapshot on the server."""

import asyncio
import io
import json
import re
import tempfile
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import PurePosixPath
from typing import IO

from pinfold.integrations.openai_agents.accounts import administrator_uid
from pinfold.integrations.openai_agents.archives import require_room, rewrite
from pinfold.integrations.openai_agents.options import NAME_PREFIX, VERSION, require_known_version
from pinfold.model.errors import InvalidRequestError, NotFoundError, PinfoldError
from pinfold.model.units import KIB, MIB
from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
from pinfold.sdk.storage.snapshots import AsyncSnapshot
from pinfold.sdk.transport.client import Client

_REFERENCE = b"pinfold-snapshot\n"
"""The start of a reference. No sandbox can forge it, since a rewritten tar starts with a dot."""
_HARMLESS = ("file changed as we read it", "File removed before we read it", "socket ignored")
_ROOT = PurePosixPath()


def drives_within(sandbox: AsyncSandbox, root: str) -> set[PurePosixPath]:
    """Return the parts of the workspace that lie on drives, which keep their own history."""
    top, paths = PurePosixPath(root), [PurePosixPath(each) for each in sandbox.info.mounts]
    if any(top.is_relative_to(path) for path in paths):
        return {_ROOT}
    return {path.relative_to(top) for path in paths if path.is_relative_to(top)}


def reference_to(snapshot_id: str) -> IO[bytes]:
    reference = {"version": VERSION, "snapshot_id": snapshot_id}
    return io.BytesIO(_REFERENCE + json.dumps(reference).encode())


def referred_snapshot(data: IO[bytes]) -> str | None:
    """Return the id in what `reference_to` gave, or None for a tar."""
    return _snapshot_id(data.read(KIB)) if data.read(len(_REFERENCE)) == _REFERENCE else None


async def discard(snapshot_id: str, client: Client) -> None:
    """Delete a snapshot that a session saved and has now replaced. Any other is left alone."""
    with suppress(NotFoundError):
        snapshot = await AsyncSnapshot.get(snapshot_id, client=client)
        if (snapshot.info.sandbox or "").startswith(NAME_PREFIX):
            await snapshot.delete(when_unused=True)


async def save_tar(sandbox: AsyncSandbox, root: str, skip: Collection[PurePosixPath]) -> IO[bytes]:
    with tempfile.TemporaryFile() as raw, ExitStack() as on_failure:
        if _ROOT in skip:
            raw.write(bytes(KIB))  # Two blocks of zeros are an empty tar.
        else:
            await _pack(sandbox, root, skip, raw)
        raw.seek(0)
        clean = on_failure.enter_context(tempfile.TemporaryFile())
        await asyncio.to_thread(rewrite, raw, clean, skip=skip)
        on_failure.pop_all()
        return clean


async def restore(
    sandbox: AsyncSandbox, root: str, skip: Collection[PurePosixPath], data: IO[bytes]
) -> None:
    """Extract a saved tar, or roll back to a saved snapshot. All of `data` is validated first."""
    with tempfile.TemporaryFile() as raw, tempfile.TemporaryFile() as clean:
        await asyncio.to_thread(_spool, data, raw)
        if snapshot_id := referred_snapshot(raw):
            await sandbox.rollback(snapshot_id)
            await sandbox.resume()
            return
        raw.seek(0)
        known = {user.uid for user in await sandbox.users.list()}
        fallback = await administrator_uid(sandbox)
        await asyncio.to_thread(
            rewrite, raw, clean, skip=skip, owner=lambda uid: uid if uid in known else fallback
        )
        if _ROOT not in skip:
            argv = ["tar", "-x", "-p", "--numeric-owner", "-f", "-", "-C", root]
            await sandbox.run(argv, stdin=clean, sudo=True, check=True)


async def _pack(
    sandbox: AsyncSandbox, root: str, skip: Collection[PurePosixPath], target: IO[bytes]
) -> None:
    excludes = []
    # This only saves work, since `rewrite` leaves them out too. BusyBox may lack the option.
    if skip and b"GNU tar" in (await sandbox.run(["tar", "--version"])).stdout:
        excludes = ["--exclude=./" + re.sub(r"[\\*?[]", r"\\\g<0>", str(path)) for path in skip]
    argv = ["tar", "-c", "-f", "-", "-C", root, *excludes, "."]
    complaints = ""
    # It runs as root, since users may have closed their files to each other.
    async with sandbox.stream(argv, sudo=True, env={"LC_ALL": "C"}) as output:
        async for chunk in output:
            if chunk.stream == "stdout":
                require_room(target.tell() + len(chunk.data))
                target.write(chunk.data)
            elif len(complaints) < MIB:
                complaints += chunk.text
        exit_code = await output.command.wait()
    serious = [line for line in complaints.splitlines() if not line.endswith(_HARMLESS)]
    if exit_code > 1 or (exit_code == 1 and (serious or not complaints)):
        raise PinfoldError(f"tar exited with {exit_code}: {' '.join(serious)[:KIB]!r}")


def _spool(data: IO[bytes], target: IO[bytes]) -> None:
    while piece := data.read(MIB):
        require_room(target.tell() + len(piece))
        target.write(piece)
    target.seek(0)


def _snapshot_id(text: bytes) -> str:
    try:
        reference = json.loads(text)
        require_known_version(reference["version"], "The reference to a snapshot")
        return str(reference["snapshot_id"])
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InvalidRequestError("The reference to a snapshot is damaged.") from None
