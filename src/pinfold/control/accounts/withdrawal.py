"""Revokes the access to a group's directory that a user would keep after losing membership."""

import contextlib

from pinfold.control.accounts.roster import Roster
from pinfold.control.accounts.storage import load_roster
from pinfold.control.sessions.live import LiveSession
from pinfold.host.guest.files import Files
from pinfold.host.guest.link import new_channel_number
from pinfold.model.errors import ConflictError, InvalidRequestError
from pinfold.model.machine.accounts import Group, User
from pinfold.model.machine.execution import ROOT, Program


async def withdraw(root: Files, roster: Roster, group: Group, user: User) -> bool:
    """Chown a user's files in a group to the administrator, and kill processes with lost rights.

    Return False if the guest is too old to do the killing.
    """
    if user.administrator or user.uid == 0:
        return True
    heir, gids = roster.administrator_ids()[0], roster.gids_of(group)
    try:
        if await root.withdraw(group.path, user=user.name, heir=heir, gids=gids):
            return True
    except InvalidRequestError as error:
        raise ConflictError(
            f"The user {user.name!r} may still be able to change the files of {group.name!r}. "
            f"{error.message} Mend that with sudo, and try again. The group's path must lead "
            "through no symlink, to a tree less than 2,048 directories deep."
        ) from None
    await _take_files_with_find(root, group.path, user.uid, heir)
    return False


async def check_reader(session: LiveSession, user: User) -> None:
    """Withdraw a user's write access, once per session, in each group that it may only read.

    The user may own files from when it could write: in another sandbox with the same drive, or
    before a snapshot. This runs at the user's first call, so that it slows no boot.
    """
    async with session.locks.hold("reader", user.name):
        if user.name in session.checked_readers:
            return
        roster = await load_roster(root := session.files(ROOT), session.image.user, whole=True)
        for group in roster.groups():
            if user.name in group.readers and user.name not in group.members:
                await withdraw(root, roster, group, user)
        session.checked_readers.add(user.name)


async def _take_files_with_find(root: Files, path: str, uid: int, heir: int) -> None:
    """Change the files' owner with `find`, for a guest that is too old to do it itself."""
    change = ["-exec", "chmod", "o-w", "{}", "+", "-exec", "chown", "-h", str(heir), "{}", "+"]
    argv = ["find", path, "-user", str(uid), "!", "-type", "l", *change]
    program = Program(argv, root.identity, "/", {"PATH": "/usr/bin:/bin"})
    with contextlib.suppress(InvalidRequestError):  # The image has no `find`.
        channel = await root.guest.run(new_channel_number(), program)
        try:
            async for _ in channel.events():
                pass
        finally:
            channel.release()
