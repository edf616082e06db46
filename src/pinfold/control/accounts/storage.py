"""This module reads the roster of users and groups from a sandbox's files, and writes it back."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from stat import S_IFREG

from pinfold.control.accounts.roster import EXTRAS_PATH, Extras, Roster, Table
from pinfold.host.guest.files import Files
from pinfold.model.errors import InvalidRequestError, NotFoundError
from pinfold.model.machine.execution import FileEntry, TreePiece
from pinfold.model.units import KIB

_MAX_FILE_BYTES = 256 * KIB
_LOCK = "/etc/.pwd.lock"
"""The lock on the account files, which `useradd` takes too."""


async def load_roster(root: Files, image_user: str, *, whole: bool = False) -> Roster:
    """Read a sandbox's users and, if `whole`, also its groups and shadow files."""
    paths = [EXTRAS_PATH, "/etc/passwd", *["/etc/group", "/etc/shadow", "/etc/gshadow"] * whole]
    found = await asyncio.gather(*(_read(root, path) for path in paths))
    stored, passwd, group, shadow, gshadow = [*found, None, None, None][:5]
    return Roster(
        Table(passwd, width=7),
        Table(group, width=4),
        Table(shadow, width=9),
        Table(gshadow, width=4),
        Extras.parse(stored),
        image_user,
    )


@contextlib.asynccontextmanager
async def editing_roster(root: Files, image_user: str) -> AsyncIterator[Roster]:
    """Lock and yield the roster, and save its changes unless the block raises."""
    async with root.locked(_LOCK):
        roster = await load_roster(root, image_user, whole=True)
        before = roster.extras.content()
        yield roster
        await root.unpack("/", _changed_files(roster, before))


async def _changed_files(roster: Roster, extras_before: bytes) -> AsyncIterator[TreePiece]:
    # A user exists once passwd names it, so passwd is written last.
    files = {EXTRAS_PATH: text} if (text := roster.extras.content()) != extras_before else {}
    for name, table in (("gshadow", roster.gshadow), ("shadow", roster.shadow)):
        if table.changed and table.exists:
            files[f"/etc/{name}"] = table.content()
    for name, table in (("group", roster.group), ("passwd", roster.passwd)):
        if table.changed:
            files[f"/etc/{name}"] = table.content()
    for path, content in files.items():
        yield FileEntry(path.lstrip("/"), S_IFREG | 0o644, len(content), keep_mode=True)
        yield content


async def _read(root: Files, path: str) -> bytes | None:
    content = b""
    try:
        async with contextlib.aclosing(root.read(path)) as chunks:
            async for chunk in chunks:
                if len(content := content + chunk) > _MAX_FILE_BYTES:
                    raise InvalidRequestError(f"{path} in the sandbox is over 256K. Shorten it.")
    except NotFoundError:
        return None
    return content
