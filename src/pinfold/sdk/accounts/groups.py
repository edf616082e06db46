"""Manages the groups of a sandbox's users, each with a directory that they share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from pinfold.sdk.records import Record, parse
from pinfold.sdk.session import SESSION_EXTRAS, SandboxPart
from pinfold.sdk.transport.api import Call
from pinfold.sdk.transport.facade import Facade, method, waited
from pinfold.sdk.values import StrPath, present, remote_path, segment

_GROUPS = f"{SESSION_EXTRAS}/groups"


@dataclass(frozen=True, kw_only=True)
class GroupInfo(Record):
    """Describes a group of a sandbox's users, who share the directory `path`."""

    name: str
    gid: int
    path: str
    members: tuple[str, ...]
    """The users who can change what is in `path`."""
    readers: tuple[str, ...]
    """The users who can only read what is in `path`."""


@final
class AsyncGroups(SandboxPart):
    """`sandbox.groups` manages groups. A running command keeps the groups that it started with."""

    async def create(self, name: str, *, path: StrPath | None = None) -> GroupInfo:
        """Add a group whose directory is `path`, or `/shared/NAME`. That directory may exist."""
        body = present(name=name, path=None if path is None else remote_path(path))
        return await self._one(Call("POST", _GROUPS, body=body))

    async def list(self) -> Sequence[GroupInfo]:
        """List the groups, except system groups and each user's personal group."""
        answer = await self._link.json(Call("GET", _GROUPS))
        return [parse(GroupInfo, raw) for raw in answer["groups"]]

    async def add_member(self, group: str, user: str, *, read_only: bool = False) -> GroupInfo:
        """Let a user into the group's directory, or change whether a member can write there."""
        body = {"readOnly": read_only}
        return await self._one(Call("PUT", _member(group, user), body=body, idempotent=True))

    async def remove_member(self, group: str, user: str) -> GroupInfo:
        """Take a user out of a group. This does nothing if the user is no member."""
        return await self._one(Call("DELETE", _member(group, user), idempotent=True))

    async def remove(self, name: str) -> None:
        """Remove a group. Its directory stays, for the administrator."""
        await self._link.json(Call("DELETE", f"{_GROUPS}/{segment(name)}"))

    async def _one(self, call: Call) -> GroupInfo:
        return parse(GroupInfo, (await self._link.json(call))["group"])


@final
class Groups(Facade[AsyncGroups]):
    """`sandbox.groups` manages groups. A running command keeps the groups that it started with."""

    create = method(waited(AsyncGroups.create))
    list = method(waited(AsyncGroups.list))
    add_member = method(waited(AsyncGroups.add_member))
    remove_member = method(waited(AsyncGroups.remove_member))
    remove = method(waited(AsyncGroups.remove))


def _member(group: str, user: str) -> str:
    return f"{_GROUPS}/{segment(group)}/members/{segment(user)}"
