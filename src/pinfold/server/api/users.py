"""These routes manage a sandbox's users and groups."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import Query
from pydantic import AfterValidator, Field
from starlette.responses import Response

from pinfold.control.accounts.changes import Accounts
from pinfold.model.machine import accounts
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts, reads
from pinfold.server.routing.answers import Answer, Reader, Shape
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import SESSION_EXTRAS, Routes

routes = Routes("users")

USERS = SESSION_EXTRAS + "/users"
GROUPS = SESSION_EXTRAS + "/groups"
MEMBER = GROUPS + "/{group}/members/{user}"


def _directory(text: str) -> str:
    path = PurePosixPath("/" + text.lstrip("/"))
    if not text.startswith("/") or ".." in path.parts or ":" in text or not text.isprintable():
        raise ValueError("use an absolute path of printable characters, without .. or a colon")
    return str(path)


def _none_or_at_least(least: float) -> AfterValidator:
    def check(number: float) -> float:
        if 0 < number < least:
            raise ValueError(f"should be at least {least}, or 0 for no limit")
        return number

    return AfterValidator(check)


Name = Annotated[
    str,
    fields.matching(r"[a-z_][a-z0-9_-]{0,28}", "use up to 29 of a-z, 0-9, _ and -, a letter first"),
]
Directory = Annotated[str, Field(max_length=256), AfterValidator(_directory)]
_Vcpus = Annotated[float, Field(ge=0, le=4096, strict=True)]
_Limit = Annotated[int, fields.between(0, 2**22)]


class LimitsBody(fields.Body):
    """These limits hold for all of a user's processes together. 0 lifts a limit."""

    memory_mib: Annotated[_Limit, _none_or_at_least(16)] | None = Field(None, alias="memory")
    vcpus: Annotated[_Vcpus, _none_or_at_least(0.05)] | None = None
    processes: Annotated[_Limit, _none_or_at_least(4)] | None = None

    def limits(self) -> dict[str, Any]:
        return self.model_dump(include=set(LimitsBody.model_fields), exclude_none=True)


class UserBody(LimitsBody):
    """This describes a user to add. Its `uid` is derived from its name unless given."""

    name: Name
    uid: Annotated[int, fields.between(1000, 60000)] | None = None
    home: Directory | None = None


class GroupBody(fields.Body):
    """This describes a group to add. Its directory is `/shared/NAME` unless `path` is given."""

    name: Name
    path: Directory | None = None


class MemberBody(fields.Body):
    """This says whether a member may only read the group's directory."""

    read_only: bool = False


class User(Shape[accounts.User]):
    """A user is an account in a sandbox, with any limits that its processes share."""

    read = Reader[accounts.User]()
    name: str
    uid: int
    home: str
    administrator: bool
    """Whether this is the image's user, whom calls act as by default."""
    memory: int | None = read(lambda u: u.limits.memory_mib or None)
    vcpus: float | None = read(lambda u: u.limits.vcpus or None)
    processes: int | None = read(lambda u: u.limits.processes or None)


class Group(Shape[accounts.Group]):
    """A group shares the directory at `path`. Its `members` may write there, and `readers` read."""

    name: str
    gid: int
    path: str
    members: tuple[str, ...]
    readers: tuple[str, ...]


OneUser, Users = Answer("OneUser", user=User), Answer("Users", users=list[User])
OneGroup, Groups = Answer("OneGroup", group=Group), Answer("Groups", groups=list[Group])


@routes.add("GET", USERS, reads(Scope.SANDBOX), Users)
async def list_users(call: Call, session_id: str) -> Response:
    """List a running sandbox's users."""
    roster = await Accounts(call.using(session_id)).roster()
    return Users(users=User.each(roster.users()))


@routes.add("POST", USERS, acts(Scope.SANDBOX, "user.create"), OneUser)
async def add_user(call: Call, session_id: str, body: UserBody) -> Response:
    """Add a user. A taken name gets 409 `user_exists`."""
    user = await Accounts(call.using(session_id)).add_user(
        body.name, uid=body.uid, home=body.home, limits=body.limits()
    )
    return OneUser(user=User.of(user))


@routes.add("PATCH", USERS + "/{user}", acts(Scope.SANDBOX, "user.update"), OneUser)
async def limit_user(call: Call, session_id: str, user: str, body: LimitsBody) -> Response:
    """Change a user's limits, with effect at once."""
    changed = await Accounts(call.using(session_id)).limit_user(user, body.limits())
    return OneUser(user=User.of(changed))


@routes.add("DELETE", USERS + "/{user}", acts(Scope.SANDBOX, "user.delete"), OneUser)
async def remove_user(
    call: Call,
    session_id: str,
    user: str,
    delete_home: Annotated[bool, Query(alias="deleteHome")] = False,
) -> Response:
    """Remove a user and its services, kill its processes and revoke its tokens.

    `deleteHome` removes its home.
    """
    session = call.using(session_id)
    removed = await Accounts(session).remove_user(user, delete_home=delete_home)
    # Revoke tokens first, since the cleanup can fail, and a retry would find no such user.
    await call.plane.tokens.revoke_user(session.record.sandbox_id, user)
    sandbox = call.plane.sandboxes.get(call.project, session.record.sandbox_name)
    await call.plane.services.remove_users(sandbox, user)
    await Accounts(session).clear_after(removed, delete_home=delete_home)
    return OneUser(user=User.of(removed))


@routes.add("GET", GROUPS, reads(Scope.SANDBOX), Groups)
async def list_groups(call: Call, session_id: str) -> Response:
    """List a running sandbox's groups."""
    roster = await Accounts(call.using(session_id)).roster()
    return Groups(groups=Group.each(roster.groups()))


@routes.add("POST", GROUPS, acts(Scope.SANDBOX, "group.create"), OneGroup)
async def add_group(call: Call, session_id: str, body: GroupBody) -> Response:
    """Add a group and its directory. A taken name gets 409 `group_exists`."""
    group = await Accounts(call.using(session_id)).add_group(body.name, path=body.path)
    return OneGroup(group=Group.of(group))


@routes.add("DELETE", GROUPS + "/{group}", acts(Scope.SANDBOX, "group.delete"), OneGroup)
async def remove_group(call: Call, session_id: str, group: str) -> Response:
    """Remove a group."""
    return OneGroup(group=Group.of(await Accounts(call.using(session_id)).remove_group(group)))


@routes.add("PUT", MEMBER, acts(Scope.SANDBOX, "group.join"), OneGroup)
async def add_member(
    call: Call, session_id: str, group: str, user: str, body: MemberBody | None = None
) -> Response:
    """Add a user to a group, or change its rights. Commands that have lost rights are killed."""
    reader = bool(body and body.read_only)
    changed = await Accounts(call.using(session_id)).set_member(
        group, user, writer=not reader, reader=reader
    )
    return OneGroup(group=Group.of(changed))


@routes.add("DELETE", MEMBER, acts(Scope.SANDBOX, "group.leave"), OneGroup)
async def remove_member(call: Call, session_id: str, group: str, user: str) -> Response:
    """Take a user out of a group, and kill its commands that have the group's rights."""
    changed = await Accounts(call.using(session_id)).set_member(
        group, user, writer=False, reader=False
    )
    return OneGroup(group=Group.of(changed))
