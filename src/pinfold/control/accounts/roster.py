"""The roster is a sandbox's account files, parsed, with the edits that can be made to them."""

import dataclasses
import hashlib
import itertools
import json
import os
import re
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.machine.accounts import Group, User, UserLimits

EXTRAS_PATH = "/etc/pinfold/accounts.json"
_EXTRAS_FORMAT = 1
MAX_USERS = 64
MAX_GROUPS = 64
_READERS = ".ro"
"""The suffix that names the second Linux group, which holds a group's read-only members."""
_PEOPLE = range(1000, 60001)
_DERIVED = range(2000, 60000)


class Table:
    """A table is a file of colon-separated records, such as /etc/passwd.

    The sandbox wrote the file, so a malformed line is ignored, and written back unchanged.
    """

    def __init__(self, content: bytes | None, *, width: int) -> None:
        self.exists = content is not None
        self._width = width
        lines = os.fsdecode(content or b"").removesuffix("\n").split("\n") if content else []
        self._lines = [line.split(":") for line in lines]
        self._original = self.content()

    def records(self) -> list[list[str]]:
        """List the well-formed records. Changing one of them changes the table."""
        return [each for each in self._lines if len(each) == self._width]

    def get(self, name: str) -> list[str] | None:
        return next((each for each in self.records() if each[0] == name), None)

    def put(self, name: str, *fields: object) -> None:
        self.remove(name)
        self._lines.append([name, *map(str, fields), *[""] * (self._width - 1 - len(fields))])

    def remove(self, name: str) -> None:
        self._lines = [each for each in self._lines if each[0] != name]

    @property
    def changed(self) -> bool:
        return self.content() != self._original

    def content(self) -> bytes:
        return os.fsencode("".join(":".join(each) + "\n" for each in self._lines))


@dataclass(frozen=True, slots=True)
class Extras:
    """The extras are what Linux's account files cannot hold: users' limits and groups' paths."""

    limits: dict[str, UserLimits] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def parse(content: bytes | None) -> "Extras":
        """Parse the file, or refuse it: with the limits unknown, nothing may run as a user."""
        if content is None:
            return Extras()
        try:
            stored = json.loads(content)
            if stored["format"] > _EXTRAS_FORMAT:
                raise InvalidRequestError(
                    f"{EXTRAS_PATH} is from a newer Pinfold. Upgrade the server."
                )
            extras = _SHAPE.validate_python(stored)
            numbers = [n for each in extras.limits.values() for n in dataclasses.astuple(each)]
            if all(0 <= number <= 2**31 for number in numbers):
                return extras
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise InvalidRequestError(
            f"{EXTRAS_PATH} in the sandbox is damaged. Mend it, or remove it and set the limits "
            "again."
        )

    def content(self) -> bytes:
        document = {"format": _EXTRAS_FORMAT, **dataclasses.asdict(self)}
        return json.dumps(document, indent=2).encode() + b"\n"


_SHAPE = TypeAdapter(Extras)


@dataclass(frozen=True, slots=True)
class Roster:
    """Answers who has an account, and edits the account files in memory."""

    passwd: Table
    group: Table
    shadow: Table
    gshadow: Table
    extras: Extras
    image_user: str
    """The administrator's name or number, perhaps followed by `:group`."""

    def find(self, name: str) -> User | None:
        """Find a user by name, even a system account, which `users` leaves out."""
        record = self.passwd.get(name)
        return self._user(record) if record else None

    def user(self, name: str) -> User:
        if (found := self.find(name)) is None:
            # This is no 404, which Vercel's clients take for a missing file.
            raise InvalidRequestError(
                f"The sandbox has no user {name!r}. `pinfold user add` makes one.",
                code="user_not_found",
            )
        return found

    def accounts(self) -> list[User]:
        """List every account, the system's too."""
        return [*filter(None, map(self._user, self.passwd.records()))]

    def linux_groups(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        """Return the gid and the members of every group, the system's and each user's own too."""
        return {
            name: (gid, _names(members))
            for name, _, text, members in self.group.records()
            if (gid := _number(text)) is not None
        }

    def users(self) -> list[User]:
        return [each for each in self.accounts() if each.administrator or each.uid in _PEOPLE]

    def administrator_ids(self) -> tuple[int, int]:
        for user in self.users():
            if user.administrator:
                return user.uid, user.gid
        uid, _, gid = self.image_user.partition(":")
        return _number(uid) or 0, _number(gid) or 0

    def groups(self) -> list[Group]:
        own = {user.gid for user in self.users()}
        members = {record[0]: _names(record[3]) for record in self.group.records()}
        return [
            Group(
                name,
                gid,
                self.extras.paths.get(name, f"/shared/{name}"),
                members[name],
                members.get(name + _READERS, ()),
            )
            for name, _, text, _ in self.group.records()
            if (gid := _number(text) or 0) in _PEOPLE
            and gid not in own
            and not name.endswith(_READERS)
        ]

    def shared_group(self, name: str) -> Group:
        for group in self.groups():
            if group.name == name:
                return group
        raise NotFoundError(f"The sandbox has no group {name!r}. `pinfold group add` makes one.")

    def add_user(self, name: str, *, uid: int | None, home: str, shell: str) -> User:
        if self.passwd.get(name):
            raise ConflictError(f"The sandbox already has a user {name!r}.", code="user_exists")
        if len(self.users()) > MAX_USERS:
            raise InvalidRequestError(f"The sandbox has {MAX_USERS} users, which is the most.")
        # A user's group is written first, so an interrupted attempt may have left only the group.
        if self.group.get(name) == [name, "x", str(uid or _preferred_id(f"user {name}")), ""]:
            self._drop_group(name)
        if uid in self._taken_ids():
            raise ConflictError(f"uid: a user or a group has the number {uid}. Pick another.")
        uid = uid or self._free_id(f"user {name}")
        self._put_group(name, uid)
        self.passwd.put(name, "x", uid, uid, "", home, shell)
        self.shadow.put(name, "*")
        return self.user(name)

    def remove_user(self, user: User) -> None:
        self.passwd.remove(user.name)
        self.shadow.remove(user.name)
        self.extras.limits.pop(user.name, None)
        for record in (*self.group.records(), *self.gshadow.records()):
            _enrol(record, user.name, member=False)
        if self.group.get(user.name) == [user.name, "x", str(user.gid), ""]:
            self._drop_group(user.name)

    def add_group(self, name: str, path: str) -> Group:
        if len(self.groups()) >= MAX_GROUPS:
            raise InvalidRequestError(f"The sandbox has {MAX_GROUPS} groups, which is the most.")
        self._put_group(name, self._free_id(f"group {name}"))
        self.extras.paths[name] = path
        return self.shared_group(name)

    def readers_gid(self, group: Group) -> int:
        """Return the gid for a group's readers, creating their Linux group if it is missing."""
        name = group.name + _READERS
        record = self.group.get(name)
        if not (gid := _number(record[2]) if record else None):
            self._drop_group(name)
            self._put_group(name, gid := self._free_id(f"group {name}"))
        return gid

    def gids_of(self, group: Group) -> list[int]:
        """Return the gid for a group's writers, and the gid for its readers if there is one."""
        readers = self.group.get(group.name + _READERS)
        return [*filter(None, (group.gid, _number(readers[2]) if readers else None))]

    def remove_group(self, group: Group) -> None:
        self._drop_group(group.name)
        self._drop_group(group.name + _READERS)
        self.extras.paths.pop(group.name, None)

    def set_membership(self, group: Group, user: str, *, writer: bool, reader: bool) -> None:
        for name, member in ((group.name, writer), (group.name + _READERS, reader)):
            for record in filter(None, (self.group.get(name), self.gshadow.get(name))):
                _enrol(record, user, member=member)

    def _user(self, record: list[str]) -> User | None:
        name, _, uid_text, gid_text, _, home, shell = record
        uid, gid = _number(uid_text), _number(gid_text)
        if uid is None or gid is None or "\0" in home + shell:
            return None
        administrator = (self.image_user.partition(":")[0] or "0") in (name, uid_text)
        limits = self.extras.limits.get(name, UserLimits())
        return User(name, uid, gid, home or "/", shell or "/bin/sh", administrator, limits)

    def _put_group(self, name: str, gid: int) -> None:
        if self.group.get(name):
            raise ConflictError(
                f"The sandbox already has a group {name!r}. Each user has a group of its own name.",
                code="group_exists",
            )
        self.group.put(name, "x", gid)
        self.gshadow.put(name, "!")

    def _drop_group(self, name: str) -> None:
        self.group.remove(name)
        self.gshadow.remove(name)

    def _taken_ids(self) -> set[int]:
        texts = [text for record in self.passwd.records() for text in record[2:4]]
        texts += [record[2] for record in self.group.records()]
        return {number for text in texts if (number := _number(text)) is not None}

    def _free_id(self, label: str) -> int:
        taken, start = self._taken_ids(), _preferred_id(label)
        for number in itertools.chain(range(start, _DERIVED.stop), _DERIVED):
            if number not in taken:
                return number
        raise InvalidRequestError("The sandbox's accounts use every id. Remove some.")


def _preferred_id(label: str) -> int:
    """Derive an id from a name, so that a drive's files have the same owners in every sandbox."""
    return _DERIVED[int.from_bytes(hashlib.sha256(label.encode()).digest()[:8]) % len(_DERIVED)]


def _number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def _names(text: str) -> tuple[str, ...]:
    return tuple(filter(None, text.split(",")))


def _enrol(record: list[str], user: str, *, member: bool) -> None:
    if (user in (names := _names(record[3]))) != member:
        record[3] = ",".join([*names, user] if member else (n for n in names if n != user))
