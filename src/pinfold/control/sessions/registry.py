"""The registry finds sessions and their commands. `boot.py` starts them and `stop.py` ends them."""

from collections.abc import Callable
from dataclasses import dataclass

from pinfold.control.catalog import Catalog, Transaction
from pinfold.control.commands.command import CommandHandle
from pinfold.control.commands.history import CommandHistory
from pinfold.control.sessions.live import LiveSession
from pinfold.model.errors import NotFoundError, SandboxStoppedError, SandboxStoppingError
from pinfold.model.records import Command, Page, PageRequest, Sandbox, Session

PENDING_SESSION = "sbx_pending"
"""The session id of every pending sandbox. Calls to it fail, and advise a resume, which waits."""


@dataclass(frozen=True, slots=True)
class Sessions:
    """Finds any session: a running one in memory, and an ended one in the catalog."""

    _catalog: Catalog
    _history: CommandHistory
    live: dict[str, LiveSession]
    """The live sessions by id, from when each is recorded as running until its end is recorded."""

    def get(self, project: str, session_id: str) -> Session:
        if session_id == PENDING_SESSION:
            raise SandboxStoppedError("The sandbox was still being created. Resume it to wait.")
        live = self.live.get(session_id)
        found = live.record if live else self._catalog.read.sessions.first(id=session_id)
        if found is None or found.project != project:
            raise NotFoundError(f"There is no session {session_id!r}.")
        return found

    def running(self, project: str, session_id: str) -> LiveSession:
        session = self.get(project, session_id)
        if session.status == "running" and (live := self.live.get(session_id)):
            return live
        why = f" {session.ending.reason.message}" if session.ending else ""
        if session.status in ("stopped", "failed"):
            what = "was paused" if session.is_paused else "has stopped"
            raise SandboxStoppedError(f"The sandbox {session.sandbox_name!r} {what}.{why}")
        raise SandboxStoppingError(
            f"The sandbox {session.sandbox_name!r} is stopping.{why}",
            code="sandbox_snapshotting" if session.status == "snapshotting" else None,
        )

    async def wait_for_dump(self, session_id: str) -> None:
        """Wait while a session's processes are being saved, since its guest then takes no call."""
        if live := self.live.get(session_id):
            await live.carries_on()

    def serving(self, sandbox: Sandbox) -> LiveSession | None:
        """Return a sandbox's latest session if that is running, and not ending or dead."""
        live = self.live.get(sandbox.session_id)
        return live if live and not (live.record.ending or live.closed.done()) else None

    async def update(self, session_id: str, change: Callable[[Transaction], object]) -> list[str]:
        """Commit a change that may touch a session's row, and return the volumes it released.

        The row is read within the transaction, so the live record never goes back to an older one.
        """

        def write(tables: Transaction) -> tuple[Session, list[str]]:
            change(tables)
            return tables.sessions.one(id=session_id), tables.released

        record, released = await self._catalog.write(write)
        if live := self.live.get(session_id):
            live.record = record
        return released

    def page(self, project: str, sandbox: Sandbox | None, page: PageRequest) -> Page[Session]:
        scope = {"sandbox_id": sandbox.id} if sandbox else {"project": project}
        return self._catalog.read.sessions.page(page, **scope)

    def command(self, project: str, session_id: str, command_id: str) -> CommandHandle:
        """Find a command by the session that it runs in, or by one that it ran in until a pause."""
        session = self.get(project, session_id)
        if running := self._running_command(session_id, command_id):
            return running
        record = self._history.find(session, command_id)
        return self._running_command(record.session_id, command_id) or self._history.reopen(record)

    def _running_command(self, session_id: str, command_id: str) -> CommandHandle | None:
        live = self.live.get(session_id)
        return live.running_command(command_id) if live else None

    def commands(self, project: str, session_id: str) -> list[Command]:
        """List a session's commands, newest first."""
        stored = self._history.of_session(self.get(project, session_id))
        live = self.live.get(session_id)
        handles = [live.running_command(each.id) if live else None for each in stored]
        return [h.record if h else each for h, each in zip(handles, stored, strict=True)][::-1]
