"""Adds, changes and removes a sandbox's users and groups, with their directories."""

import contextlib
import dataclasses
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import PurePosixPath
from typing import Any

from pinfold.control.accounts.actor import quota_of
from pinfold.control.accounts.roster import Roster
from pinfold.control.accounts.storage import editing_roster, load_roster
from pinfold.control.accounts.withdrawal import withdraw
from pinfold.control.sessions.live import LiveSession
from pinfold.model.errors import CapacityError, ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.machine.accounts import Group, User
from pinfold.model.machine.execution import ROOT, Identity

_SYSTEM = ("bin", "boot", "dev", "etc", "lib", "lib64", "proc", "root", "sbin", "sys", "usr")
_COMMON = ("/", "/home", "/opt", "/run", "/shared", "/srv", "/tmp", "/var", "/var/lib", "/var/tmp")


class Accounts:
    """Changes the users and groups of one running session."""

    def __init__(self, session: LiveSession) -> None:
        self._session = session
        self._root = session.files(ROOT)

    async def roster(self) -> Roster:
        return await load_roster(self._root, self._session.image.user, whole=True)

    async def add_user(
        self, name: str, *, uid: int | None, home: str | None, limits: Mapping[str, Any]
    ) -> User:
        home = home or f"/home/{name}"
        shell = "/bin/bash" if await self._exists("/bin/bash") else "/bin/sh"
        async with self._editing() as roster:
            # If the name is taken, let `add_user` say so: that is the more useful error.
            if not roster.find(name):
                _require_apart(roster, home, "home")
            user = roster.add_user(name, uid=uid, home=home, shell=shell)
            roster.extras.limits[name] = dataclasses.replace(user.limits, **limits)
            # As on Vercel, the administrator's group may enter the new home.
            gid = roster.administrator_ids()[1]
            if await self._root.make_home(home, uid=user.uid, gid=gid):
                with contextlib.suppress(NotFoundError):
                    theirs = self._session.files(_by_number(user))
                    await theirs.unpack(home, self._root.pack("/etc/skel"))
        return roster.user(name)

    async def limit_user(self, name: str, limits: Mapping[str, Any]) -> User:
        async with self._editing() as roster:
            user = _ordinary(roster, name)
            roster.extras.limits[name] = dataclasses.replace(user.limits, **limits)
            try:
                await self._put_in_force(roster.user(name))
            except CapacityError:
                await self._put_in_force(user)
                raise ConflictError(
                    f"The user {name!r} uses more than that now. End some of its commands first."
                ) from None
        return roster.user(name)

    async def remove_user(self, name: str, *, delete_home: bool) -> User:
        """Remove a user's account. Call `clear_after` next, for its processes and its home."""
        async with self._editing() as roster:
            roster.remove_user(user := _ordinary(roster, name))
            if delete_home:
                _require_apart(roster, user.home, "home")
        self._root.guest.latest_quotas.pop(quota_of(user, self._session).number, None)
        return user

    async def clear_after(self, user: User, *, delete_home: bool) -> None:
        """Kill a removed user's processes, now that none can start. Delete its home if asked."""
        await self._session.files(_by_number(user)).end_processes()
        try:
            if delete_home and (await self._root.stat(user.home, follow=False)).uid == user.uid:
                await self._root.remove(user.home, recursive=True)
        except NotFoundError:
            pass
        except InvalidRequestError as error:
            raise ConflictError(
                "The user is removed, but not its home, which may be or hold a drive. "
                f"{error.message} Delete what is left with sudo."
            ) from None

    async def add_group(self, name: str, *, path: str | None) -> Group:
        path = path or f"/shared/{name}"
        async with self._editing() as roster:
            if not roster.group.get(name):
                _require_apart(roster, path, "path")
            await self._share(roster, group := roster.add_group(name, path))
        return group

    async def remove_group(self, name: str) -> Group:
        async with self._editing() as roster:
            roster.remove_group(group := roster.shared_group(name))
        return group

    async def set_member(self, name: str, user: str, *, writer: bool, reader: bool) -> Group:
        """Make a user a group's writer or reader or, with neither, no member of it.

        Processes that have the lost rights are killed. An old guest kills all of the user's.
        """
        async with self._editing() as roster:
            group = roster.shared_group(name)
            if writer or reader:
                roster.user(user)
            # A group made by `groupadd` has no readers until now.
            if reader and name not in roster.extras.paths:
                await self._share(roster, group)
            roster.set_membership(group, user, writer=writer, reader=reader)
        # Withdraw only after the save, or a new command could start with the old rights.
        if not writer and (account := roster.find(user)):
            is_complete = await withdraw(self._root, roster, group, account)
            if not is_complete and user in (*group.members, *(() if reader else group.readers)):
                await self._session.files(_by_number(account)).end_processes()
        return roster.shared_group(name)

    def _editing(self) -> AbstractAsyncContextManager[Roster]:
        return editing_roster(self._root, self._session.image.user)

    async def _share(self, roster: Roster, group: Group) -> None:
        uid, readers = roster.administrator_ids()[0], roster.readers_gid(group)
        await self._root.share(group.path, uid=uid, writers=group.gid, readers=readers)

    async def _put_in_force(self, user: User) -> None:
        """Apply a user's limits now, by making a file call under them so the guest sets them."""
        quota = quota_of(user, self._session)
        self._root.guest.latest_quotas[quota.number] = quota
        await self._session.files(dataclasses.replace(ROOT, quota=quota)).stat("/", follow=True)

    async def _exists(self, path: str) -> bool:
        try:
            await self._root.stat(path, follow=True)
        except (NotFoundError, InvalidRequestError):
            return False
        return True


def _by_number(user: User) -> Identity:
    return Identity(f"{user.uid}:{user.gid}", confined=True)


def _ordinary(roster: Roster, name: str) -> User:
    user = roster.user(name)
    if user.administrator or user not in roster.users():
        kind = "the administrator" if user.administrator else "an account of the system"
        raise InvalidRequestError(f"{name!r} is {kind}, which cannot be limited or removed.")
    return user


def _require_apart(roster: Roster, text: str, field: str) -> None:
    """Refuse a directory that belongs to the system, or overlaps a home or a group's directory.

    Whoever may write to the outer directory could replace everything below it.
    """
    path = PurePosixPath("/" + text.lstrip("/"))
    is_odd = not text.startswith("/") or ".." in path.parts
    if is_odd or str(path) in _COMMON or path.parts[1] in _SYSTEM:
        raise InvalidRequestError(f"{field}: {text!r} belongs to the system. Pick another.")
    # Work is often kept in the administrator's home, which others can enter.
    places = [(u.home, f"the home of {u.name!r}", u.administrator) for u in roster.users()]
    places += [(g.path, f"the directory of {g.name!r}", False) for g in roster.groups()]
    for other, what, may_hold_it in places:
        inside = path.is_relative_to(other) and not may_hold_it
        if inside or PurePosixPath(other).is_relative_to(path):
            raise InvalidRequestError(f"{field}: {text!r} overlaps {what}. Pick another.")
