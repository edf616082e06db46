"""A pane is a sandbox with a pane's tags, together with this machine's record of it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from pinfold.model.errors import ConflictError, InvalidRequestError, NotFoundError
from pinfold.model.protocol.work_marks import PANE_TAG, UNFINISHED_PANE_TAG
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.sandbox.keep_alive import keep_running
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.terminals.terminal import Terminal
from pinfold.sdk.transport.client import Client
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import DirectoryLink, unapplied

TERMINAL = "agent"
_FORMAT = 1
_ID_TAG, _AGENT_TAG, _AGENT_GONE_TAG = "pane-id", "pane-agent", "pane-agent-gone"
_QUIET = timedelta(seconds=10)
_NO_LINK = "link_not_found"

Status = Literal["working", "waiting", "exited", "stopped", "starting", "missing"]


@dataclass(frozen=True, kw_only=True)
class Choices:
    """Keeps what the command line asked for, for `replace`. It names each `--secret`."""

    directory: str = "."
    args: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    """What `--allow` adds to the usual policy."""
    sandbox: dict[str, Any] = field(default_factory=dict)
    """The flags of the sandbox that were given, by their names in `SandboxFlags`."""
    exclude: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    picked: list[str] = field(default_factory=list)
    """The held-back paths that the user included when asked."""
    history: bool = False
    settings: bool = False
    idle: str | None = None


@dataclass(frozen=True, kw_only=True)
class PaneRecord:
    """Holds what this machine stores about a pane that it started."""

    id: str
    """The pane's id. Its sandbox has it as a tag, to tell it from another of the same name."""
    server: str
    project: str
    """The project, on the server, of the token that started the pane."""
    name: str
    agent: str
    root: str
    choices: Choices

    def save(self, state: LocalStore) -> None:
        state.write("panes", self.id, asdict(self))

    def tags(self, *, finished: bool) -> dict[str, str]:
        tags = {PANE_TAG: str(_FORMAT), _ID_TAG: self.id, _AGENT_TAG: self.agent}
        return tags if finished else tags | {UNFINISHED_PANE_TAG: "yes"}


class Pane:
    """Controls a pane. One from another machine has no record, and a missing one no sandbox."""

    def __init__(
        self, state: LocalStore, sandbox: Sandbox | None, record: PaneRecord | None
    ) -> None:
        self._state, self._sandbox, self.record = state, sandbox, record
        if record:
            self.name, self.agent = record.name, record.agent
        elif sandbox:
            self.name, self.agent = sandbox.name, sandbox.info.tags.get(_AGENT_TAG, "")

    @property
    def is_missing(self) -> bool:
        return self._sandbox is None

    @property
    def root(self) -> Path | None:
        return Path(self.record.root) if self.record else None

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise NotFoundError(
                f"The sandbox of pane {self.name} is gone. `pinfold pane replace {self.name}` "
                f"starts another, and `pinfold pane rm {self.name}` forgets it.",
                code="pane_missing",
            )
        if self._sandbox.info.tags[PANE_TAG] != str(_FORMAT):
            raise InvalidRequestError(f"A newer Pinfold started pane {self.name}. Upgrade.")
        return self._sandbox

    @property
    def is_unfinished(self) -> bool:
        return UNFINISHED_PANE_TAG in self.sandbox.info.tags

    def require_finished(self) -> None:
        if self.is_unfinished:
            raise InvalidRequestError(
                f"Pane {self.name} has not finished starting. If that was cut short, use "
                f"`pinfold pane replace {self.name}`.",
                code="pane_unfinished",
            )

    def require_record(self) -> PaneRecord:
        if self.record is None:
            raise NotFoundError(
                f"Pane {self.name} was started on another machine, or with another "
                "PINFOLD_PANES_HOME. Its baseline is there, so do this there.",
                code="pane_elsewhere",
            )
        return self.record

    def link(self) -> DirectoryLink:
        """Return the link between the local directory and the pane's copy of it."""
        if not self.is_missing:
            self.require_finished()
        return self._state.transfers.open(self.require_record().id)

    def awake(self, duration: timedelta = timedelta(minutes=1)) -> Sandbox:
        """Resume the sandbox, and keep it running for `duration` if the server allows that."""
        try:
            keep_running(self.sandbox, duration)
        except ConflictError as error:
            if error.code != "drive_missing":
                raise
            # The drive with the agent's install is gone. Unmount it, so that the work is reachable.
            self.sandbox.update(mounts={}, tags={**self.sandbox.info.tags, _AGENT_GONE_TAG: "yes"})
            keep_running(self.sandbox, duration)
        return self.sandbox

    def require_agent(self) -> None:
        if _AGENT_GONE_TAG in self.awake().info.tags:
            raise NotFoundError(
                f"The drive with the agent of {self.name} was removed. Take its work with "
                f"`pinfold pane apply {self.name}`, then use `pinfold pane replace {self.name}`.",
                code="pane_agent_gone",
            )

    def terminal(self) -> Terminal | None:
        """Return the agent's terminal, or None if the agent is not running."""
        running = self.sandbox.terminals.list() if self.sandbox.info.status == "running" else ()
        ours = (each for each in running if each.info.name == TERMINAL and each.info.raw["own"])
        return next(ours, None)

    def status(self) -> tuple[Status, int]:
        """Return the pane's status, and the number of attached clients."""
        if self._sandbox is None:
            return "missing", 0
        if self.is_unfinished:
            return "starting", 0
        if (terminal := self.terminal()) is None:
            return "exited" if self._sandbox.info.status == "running" else "stopped", 0
        printed = terminal.info.last_output_at
        is_busy = printed and datetime.now(UTC) - printed < _QUIET
        return "working" if is_busy else "waiting", terminal.info.clients

    def require_applied(self) -> None:
        """Raise if deleting the pane would lose work, or if that cannot be told."""
        if self.is_missing or self.is_unfinished:
            return
        link, diff = self.link(), f"pinfold pane diff {self.name}"
        unapplied.require_applied(link, self.awake(), diff_command=diff, code="pane_unapplied")

    def delete(self) -> None:
        if self._sandbox:
            self._sandbox.delete(missing_ok=True)
        if self.record:
            try:
                self._state.transfers.open(self.record.id).forget()
            except NotFoundError as error:
                if error.code != _NO_LINK:
                    raise
            self._state.remove("panes", self.record.id)


def list_panes(state: LocalStore, client: Client) -> list[Pane]:
    """List the server's panes, and this machine's whose sandbox is gone, sorted by name."""
    records, panes = _records(state), []
    for sandbox in Sandbox.list(tags={PANE_TAG: str(_FORMAT)}, client=client):
        panes.append(Pane(state, sandbox, _take_own(records, sandbox)))
    panes += [Pane(state, None, record) for record in _expected(client, records)]
    return sorted(panes, key=lambda pane: pane.name)


def find_pane(state: LocalStore, client: Client, name: str) -> Pane:
    records = _records(state)
    with suppress(NotFoundError):
        sandbox = Sandbox.get(name, client=client)
        if PANE_TAG in sandbox.info.tags:
            return Pane(state, sandbox, _take_own(records, sandbox))
    for record in _expected(client, records):
        if record.name == name:
            return Pane(state, None, record)
    message = f"There is no pane {name!r} on {client.url}. `pinfold pane ls` lists them."
    raise NotFoundError(message, code="pane_not_found")


def _records(state: LocalStore) -> dict[str, PaneRecord]:
    """Read the records of every server, since one may have several addresses or have moved."""
    return {
        stored["id"]: PaneRecord(choices=_choices(stored.pop("choices")), **stored)
        for stored in state.read_all("panes")
    }


def _choices(stored: dict[str, Any]) -> Choices:
    """Load the choices of either format. The first had three of the sandbox's flags at its top."""
    moved = {name: stored.pop(name) for name in ("secrets", "env", "ports") if name in stored}
    return Choices(**{"sandbox": moved, **stored})


def _expected(client: Client, records: dict[str, PaneRecord]) -> list[PaneRecord]:
    """Pick the records whose sandbox this client could see, so that absent means deleted."""
    if not (here := [each for each in records.values() if each.server == client.url]):
        return []
    token = Tokens.current(client=client)
    return [each for each in here if each.project == token.project and not token.sandbox]


def _take_own(records: dict[str, PaneRecord], sandbox: Sandbox) -> PaneRecord | None:
    """Remove and return the sandbox's record. The name must match, since a fork copies tags."""
    record = records.get(sandbox.info.tags.get(_ID_TAG, ""))
    return records.pop(record.id) if record and record.name == sandbox.name else None
