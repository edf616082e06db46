"""A sandbox's users and groups."""

from dataclasses import asdict
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import AfterValidator, Field
from starlette.responses import Response

from pinfold.control.accounts.changes import Accounts
from pinfold.model import accounts
from pinfold.server import fields
from pinfold.server.call import Call
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.routes import SESSION_EXTRAS

router = APIRouter(tags=["users"])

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
_Limit = Annotated[int, Field(ge=0, le=2**22, strict=True)]


class LimitsBody(fields.Body):
    memory_mib: Annotated[_Limit, _none_or_at_least(16)] | None = Field(None, alias="memory")
    vcpus: Annotated[float, Field(ge=0, le=4096, strict=True), _none_or_at_least(0.05)] | None = (
        None
    )
    processes: Annotated[_Limit, _none_or_at_least(4)] | None = None

    def limits(self) -> dict[str, Any]:
        return self.model_dump(include=set(LimitsBody.model_fields), exclude_none=True)


class UserBody(LimitsBody):
    name: Name
    uid: Annotated[int, Field(ge=1000, le=60000, strict=True)] | None = None
    home: Directory | None = None


class GroupBody(fields.Body):
    name: Name
    path: Directory | None = None


class MemberBody(fields.Body):
    read_only: bool = False


class User(fields.Body):
    name: str
    uid: int
    home: str
    administrator: bool
    memory: int | None = None
    vcpus: float | None = None
    processes: int | None = None


class Group(fields.Body):
    name: str
    gid: int
    path: str
    members: list[str]
    readers: list[str]


OneUser, OneGroup = described("OneUser", user=User), described("OneGroup", group=Group)


def _user(user: accounts.User) -> Json:
    return without_absent(
        name=user.name,
        uid=user.uid,
        home=user.home,
        administrator=user.administrator,
        memory=user.limits.memory_mib or None,
        vcpus=user.limits.vcpus or None,
        processes=user.limits.processes or None,
    )


@router.get(USERS, response_model=described("Users", users=list[User]))
async def list_users(call: Call, session_id: str) -> Response:
    roster = await Accounts(call.running(session_id)).roster()
    return answer(users=[_user(each) for each in roster.users()])


@router.post(USERS, response_model=OneUser)
async def add_user(call: Call, session_id: str, body: UserBody) -> Response:
    user = await Accounts(call.running(session_id)).add_user(
        body.name, uid=body.uid, home=body.home, limits=body.limits()
    )
    return answer(user=_user(user))


@router.patch(USERS + "/{user}", response_model=OneUser)
async def limit_user(call: Call, session_id: str, user: str, body: LimitsBody) -> Response:
    changed = await Accounts(call.running(session_id)).limit_user(user, body.limits())
    return answer(user=_user(changed))


@router.delete(USERS + "/{user}", response_model=OneUser)
async def remove_user(
    call: Call,
    session_id: str,
    user: str,
    delete_home: Annotated[bool, Query(alias="deleteHome")] = False,
) -> Response:
    session = call.running(session_id)
    removed = await Accounts(session).remove_user(user, delete_home=delete_home)
    # First, since the rest can fail, and a second attempt would find no such user.
    await call.plane.tokens.revoke_user(session.record.sandbox_id, user)
    await Accounts(session).clear_after(removed, delete_home=delete_home)
    return answer(user=_user(removed))


@router.get(GROUPS, response_model=described("Groups", groups=list[Group]))
async def list_groups(call: Call, session_id: str) -> Response:
    roster = await Accounts(call.running(session_id)).roster()
    return answer(groups=[asdict(each) for each in roster.groups()])


@router.post(GROUPS, response_model=OneGroup)
async def add_group(call: Call, session_id: str, body: GroupBody) -> Response:
    group = await Accounts(call.running(session_id)).add_group(body.name, path=body.path)
    return answer(group=asdict(group))


@router.delete(GROUPS + "/{group}", response_model=OneGroup)
async def remove_group(call: Call, session_id: str, group: str) -> Response:
    return answer(group=asdict(await Accounts(call.running(session_id)).remove_group(group)))


@router.put(MEMBER, response_model=OneGroup)
async def add_member(
    call: Call, session_id: str, group: str, user: str, body: MemberBody | None = None
) -> Response:
    reader = bool(body and body.read_only)
    changed = await Accounts(call.running(session_id)).set_member(
        group, user, writer=not reader, reader=reader
    )
    return answer(group=asdict(changed))


@router.delete(MEMBER, response_model=OneGroup)
async def remove_member(call: Call, session_id: str, group: str, user: str) -> Response:
    changed = await Accounts(call.running(session_id)).set_member(
        group, user, writer=False, reader=False
    )
    return answer(group=asdict(changed))
