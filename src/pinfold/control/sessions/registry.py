"""Finding sessions and their commands. `booting` starts them, and `endings` ends them."""

from collections.abc import Callable

from pinfold.control.capacity.admission import Admission
from pinfold.control.capacity.pool import Pool
from pinfold.control.commands.command import CommandHandle
from pinfold.control.commands.history import CommandHistory
from pinfold.control.context import Context
from pinfold.control.sandboxes.pending import PENDING_SESSION
from pinfold.control.sessions.live import LiveSession
from pinfold.control.storage.mounts import Mounts
from pinfold.host.engines.contract import Instance
from pinfold.model.errors import (
    NotFoundError,
    SandboxStoppedError,
    SandboxStoppingError,
)
from pinfold.model.records import (
    Command,
    Page,
    PageRequest,
    Sandbox,
    Session,
)


class Sessions:
    def __init__(self, context: Context, history: CommandHistory, mounts: Mounts) -> None:
        self._context = context
        self._history = history
        self._mounts = mounts
        self.live: dict[str, LiveSession] = {}
        """From the moment that it is recorded as running until its end is recorded."""
        self.admission = Admission(context, self.live)
        self.pool = Pool(context, self.admission)
        self.on_running: Callable[[LiveSession, Instance], None] = lambda live, instance: None

    def get(self, project: str, session_id: str) -> Session:
        live = self.live.get(session_id)
        found = live.record if live else self._context.catalog.read.sessions.first(id=session_id)
        if session_id == PENDING_SESSION:
            raise SandboxStoppedError("The sandbox was still being created. Resume it to wait.")
        if found is None or found.project != project:
            raise NotFoundError(f"There is no session {session_id!r}.")
        return found

    def running(self, project: str, session_id: str) -> LiveSession:
        session = self.get(project, session_id)
        if session.status == "running" and (live := self.live.get(session_id)):
            return live
        why = f" {session.ending.reason.message}" if session.ending else ""
        if session.status in ("stopped", "failed"):
            raise SandboxStoppedError(f"The sandbox {session.sandbox_name!r} has stopped.{why}")
        raise SandboxStoppingError(
            f"The sandbox {session.sandbox_name!r} is stopping.{why}",
            code="sandbox_snapshotting" if session.status == "snapshotting" else None,
        )

    def reload(self, session_id: str) -> None:
        """After a change to a running session's row."""
        if live := self.live.get(session_id):
            live.record = self._context.catalog.read.sessions.one(id=session_id)

    def page(self, project: str, sandbox: Sandbox | None, page: PageRequest) -> Page[Session]:
        scope = {"sandbox_id": sandbox.id} if sandbox else {"project": project}
        return self._context.catalog.read.sessions.page(page, **scope)

    def command(self, project: str, session_id: str, command_id: str) -> CommandHandle:
        session, live = self.get(project, session_id), self.live.get(session_id)
        running = live.running_command(command_id) if live else None
        return running or self._history.open(session, command_id)

    def commands(self, project: str, session_id: str) -> list[Command]:
        """Newest first."""
        stored = self._history.of_session(self.get(project, session_id))
        live = self.live.get(session_id)
        handles = [live.running_command(each.id) if live else None for each in stored]
        return [h.record if h else each for h, each in zip(handles, stored, strict=True)][::-1]

    def go_live(self, session: Session, sandbox: Sandbox, instance: Instance) -> LiveSession:
        self._context.instances[session.id] = instance
        live = self.live[session.id] = LiveSession(
            self._context, self._history, session, instance.guest
        )
        live.persistent = sandbox.config.persistent
        live.has_drives = bool(self._mounts.of_session(session.id))
        self._context.previews.expose(sandbox.id, sandbox.config.ports)
        self.on_running(live, instance)
        return live
