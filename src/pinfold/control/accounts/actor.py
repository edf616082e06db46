"""An actor is the identity that a call runs as: a session's administrator, root, or a user."""

import dataclasses
import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pinfold.control.accounts.roster import Roster
from pinfold.control.accounts.storage import load_roster
from pinfold.control.accounts.withdrawal import check_reader
from pinfold.control.commands.command import CommandHandle, delegate_of
from pinfold.control.sessions.live import LiveSession
from pinfold.host.guest.files import MAX_PATH_BYTES, Files
from pinfold.model.errors import ForbiddenError, InvalidRequestError
from pinfold.model.machine.accounts import User
from pinfold.model.machine.execution import ROOT, Identity, Program, TerminalSize, UserQuota

_PERSONAL = ("HOME", "USER", "LOGNAME", "TMPDIR", "XDG_RUNTIME_DIR")
"""The variables that users do not inherit, since they are set for the administrator."""


@dataclass(frozen=True, slots=True)
class CommandRequest:
    """A command request is what a caller asks to run, before its user's defaults are filled in."""

    argv: Sequence[str]
    cwd: str | None
    env: Mapping[str, str]
    stdin: bool
    terminal: TerminalSize | None
    timeout_ms: int | None
    key: str | None = None
    keeps_alive: bool = False
    """If set, a session with the default timeout goes on for as long as the command runs."""
    service: str | None = None
    """The name of the service that this is a run of."""


@dataclass(frozen=True, slots=True)
class Actor:
    """Runs commands and file calls with one user's identity, directory and environment."""

    session: LiveSession
    user: User | None
    """The user to act as, or None for the administrator."""
    sudo: bool = False

    @staticmethod
    async def of(
        session: LiveSession, name: str | None, *, sudo: bool = False, confined: bool = False
    ) -> "Actor":
        """Return a user's actor. A `confined` caller is refused root and the administrator."""
        if name is None:
            return Actor(session, None, sudo)
        if sudo:
            raise InvalidRequestError("Set sudo or user, not both: users have no sudo.")
        user = (await _roster(session)).user(name)
        if not (user.administrator or user.uid == 0):
            await check_reader(session, user)
            return Actor(session, user)
        if confined:
            raise ForbiddenError(
                f"This token is for {name!r}, who administers the sandbox. "
                "Use one for another user, or for the whole sandbox."
            )
        return Actor(session, None, sudo=not user.administrator)

    @property
    def files(self) -> Files:
        return self.session.files(self.identity)

    def absolute(self, path: str, cwd: str | None = None) -> str:
        """Make a path absolute. `..` stays, since only the sandbox knows what is a symlink."""
        start = self.user.home if self.user else self.session.record.cwd
        joined = posixpath.join(start, cwd or "", path)
        if len(joined.encode(errors="surrogateescape")) > MAX_PATH_BYTES:
            field = "path" if path else "cwd"
            raise InvalidRequestError(f"{field}: over {MAX_PATH_BYTES} bytes once made absolute.")
        return "/" + "/".join(part for part in joined.split("/") if part not in ("", "."))

    async def run(self, request: CommandRequest) -> CommandHandle:
        program = Program(
            argv=request.argv,
            identity=await self._identity_for(request.argv),
            cwd=self.absolute("", request.cwd),
            env={**self.environment(terminal=bool(request.terminal)), **request.env},
            stdin=request.stdin,
            terminal=request.terminal,
            timeout_ms=request.timeout_ms,
            is_service=request.service is not None,
        )
        name = self.user.name if self.user else None
        return await self.session.run(
            program,
            user=name,
            key=request.key,
            keeps_alive=request.keeps_alive,
            service=request.service,
        )

    @property
    def identity(self) -> Identity:
        if self.user is None:
            return ROOT if self.sudo else Identity(self.session.image.user)
        return Identity(self.user.name, quota_of(self.user, self.session), confined=True)

    async def _identity_for(self, argv: Sequence[str]) -> Identity:
        """Return the identity to run as, with the limits of any user that `argv` switches to."""
        name = None if self.user else delegate_of(argv)
        user = (await _roster(self.session)).find(name) if name else None
        if user is None or user.administrator or user.uid == 0:
            return self.identity
        await check_reader(self.session, user)
        return dataclasses.replace(self.identity, quota=quota_of(user, self.session))

    def environment(self, *, terminal: bool) -> dict[str, str]:
        env = self.session.base_environment()
        if self.sudo:
            user = self.session.image.user.partition(":")[0]
            env |= {"USER": "root", "LOGNAME": "root", "HOME": "/root", "SUDO_USER": user}
        if terminal:
            env.setdefault("TERM", "xterm-256color")
        env |= self.session.record.env
        if self.user:
            env = {name: value for name, value in env.items() if name not in _PERSONAL}
            env["SHELL"] = self.user.shell
            if "PATH" in env:
                env["PATH"] = f"{self.user.home}/.local/bin:{env['PATH']}"
        return env


def quota_of(user: User, session: LiveSession) -> UserQuota:
    number = int.from_bytes(hashlib.sha256(ascii(user.name).encode()).digest()[:8]) | 1
    vcpus = min(user.limits.vcpus, session.record.resources.vcpus)
    return UserQuota(number, dataclasses.replace(user.limits, vcpus=vcpus), user.uid)


async def _roster(session: LiveSession) -> Roster:
    """Read the users anew, since a command may have run `useradd`."""
    async with session.lookups:
        return await load_roster(session.files(ROOT), session.image.user)
