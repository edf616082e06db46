"""Manages the Linux users of a sandbox."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, final

from pinfold.model.units import MIB
from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.session import SESSION_EXTRAS, SandboxPart
from pinfold.sdk.transport.api import Call
from pinfold.sdk.transport.facade import Facade, method, waited
from pinfold.sdk.values import Json, Size, StrPath, mebibytes, present, remote_path, segment

_USERS = f"{SESSION_EXTRAS}/users"


@dataclass(frozen=True, kw_only=True)
class UserInfo(Record):
    """Describes a user of a sandbox. A limit is None where only the sandbox's own applies."""

    name: str
    uid: int
    home: str
    administrator: bool
    """Whether this is the image's user, which calls act as unless they name another."""
    memory: Annotated[int | None, Wire(convert=lambda count: count * MIB)]
    """The limit on its memory, in bytes."""
    vcpus: float | None
    processes: int | None


@final
class AsyncUsers(SandboxPart):
    """`sandbox.users` manages its Linux users. To act as one of them, see `sandbox.as_user`."""

    async def create(
        self,
        name: str,
        *,
        memory: Size | None = None,
        vcpus: float | None = None,
        processes: int | None = None,
        home: StrPath | None = None,
        uid: int | None = None,
    ) -> UserInfo:
        """Add a user with a private home and no sudo. A taken name raises `ConflictError`.

        The user's processes share the limits. The same name gets the same uid in every sandbox,
        unless another user there has that uid.
        """
        place = None if home is None else remote_path(home)
        body = present(name=name, home=place, uid=uid, **_limits(memory, vcpus, processes))
        return await self._one(Call("POST", _USERS, body=body))

    async def list(self) -> Sequence[UserInfo]:
        """List the users, with the administrator and without the system's accounts."""
        answer = await self._link.json(Call("GET", _USERS))
        return [parse(UserInfo, raw) for raw in answer["users"]]

    async def update(
        self,
        name: str,
        *,
        memory: Size | None = None,
        vcpus: float | None = None,
        processes: int | None = None,
    ) -> UserInfo:
        """Change the limits given, also for the user's running processes. 0 lifts a limit."""
        body = _limits(memory, vcpus, processes)
        return await self._one(Call("PATCH", _path(name), body=body, idempotent=True))

    async def remove(self, name: str, *, delete_home: bool = False) -> None:
        """Remove a user and its services, kill its processes and revoke its tokens."""
        await self._link.json(Call("DELETE", _path(name), {"deleteHome": delete_home}))

    async def _one(self, call: Call) -> UserInfo:
        return parse(UserInfo, (await self._link.json(call))["user"])


@final
class Users(Facade[AsyncUsers]):
    """`sandbox.users` manages its Linux users. To act as one of them, see `sandbox.as_user`."""

    create = method(waited(AsyncUsers.create))
    list = method(waited(AsyncUsers.list))
    update = method(waited(AsyncUsers.update))
    remove = method(waited(AsyncUsers.remove))


def _path(name: str) -> str:
    return f"{_USERS}/{segment(name)}"


def _limits(memory: Size | None, vcpus: float | None, processes: int | None) -> Json:
    amount = None if memory is None else 0 if memory in (0, "0") else mebibytes(memory)
    return present(memory=amount, vcpus=vcpus, processes=processes)
