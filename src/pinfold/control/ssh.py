"""This module opens SSH connections, each as the user that a call acts as."""

import contextlib
import logging
from collections.abc import AsyncIterator

from pinfold.control.accounts.actor import Actor
from pinfold.control.accounts.roster import Roster
from pinfold.control.accounts.storage import load_roster
from pinfold.host.guest.files import Files
from pinfold.host.ssh.installation import OpenSsh
from pinfold.host.ssh.login import Login
from pinfold.host.ssh.sshd import Sshd as Sshd
from pinfold.model.errors import StorageFullError, UnavailableError
from pinfold.model.machine.accounts import User, UserLimits
from pinfold.model.machine.execution import ROOT
from pinfold.model.machine.images import Progress

log = logging.getLogger(__name__)


class Ssh:
    """Starts an sshd for each connection, with the user, variables and limits of a command."""

    def __init__(self, openssh: OpenSsh) -> None:
        self._openssh = openssh

    async def prepare(self, progress: Progress, *, renew: bool) -> None:
        """Fetch OpenSSH ahead of its first use, which tries again if this fails."""
        try:
            await self._openssh.fetch(progress, renew=renew)
        except UnavailableError as error:
            # A machine without a network must still get through `setup`.
            log.warning("OpenSSH was not fetched: %s", error.message)

    @contextlib.asynccontextmanager
    async def connect(self, actor: Actor) -> AsyncIterator[Sshd]:
        session = actor.session
        root = Files(actor.files.guest, ROOT)  # Not durable, as it writes only to memory.
        async with contextlib.AsyncExitStack() as stack:
            try:
                async with session.locks.hold("openssh"):
                    await self._openssh.install(root)
                async with session.lookups:
                    roster = await load_roster(root, session.image.user, whole=True)
                login = _login(actor, roster)
                sshd = await stack.enter_async_context(Sshd.serving(root.guest, login))
            except StorageFullError:
                raise StorageFullError(
                    "SSH needs 20 MB in the sandbox's /dev, which is full. Stop it, then try again."
                ) from None
            yield sshd


def _login(actor: Actor, roster: Roster) -> Login:
    accounts = roster.accounts()
    uid, gid = (0, 0) if actor.sudo else roster.administrator_ids()
    # An image may name a user, by number, that /etc/passwd lacks.
    unlisted = User(f"user{uid}" if uid else "root", uid, gid, "/", "/bin/sh", True, UserLimits())
    listed = (each for each in accounts if (each.uid == 0 if actor.sudo else each.administrator))
    user = actor.user or next(listed, unlisted)
    env = actor.environment(terminal=False)
    return Login(actor.identity, user, env, accounts, roster.linux_groups())
