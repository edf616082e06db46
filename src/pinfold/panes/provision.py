"""Makes panes: the first from an upload, and each further one as a fork of the first."""

import io
import itertools
import os
import re
import tarfile
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial

from pinfold.model.errors import InvalidRequestError, PinfoldError, UnavailableError
from pinfold.panes import installs, personal, setups
from pinfold.panes.config import AgentConfig, SharedConfig
from pinfold.panes.pane import Pane, PaneRecord, list_panes
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.builds.records import BuildEvent
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.workspace import missing_files
from pinfold.workspace.environment import ProjectEnvironment
from pinfold.workspace.projects import setup_commands
from pinfold.workspace.transfer import Plan, Progress

_FILL_HOME = """
set -e
tar -xmf - -C "$HOME"
[ -z "$1" ] || git config --global user.name "$1"
[ -z "$2" ] || git config --global user.email "$2"
"""
# The user's own instructions stay. A fork of a finished pane has the note already.
_PASS_ON_NOTE = """
set -e
note=$1 heading=$2 instructions="$HOME/$3"
if [ -f "$note" ] && ! grep -qsxF "$heading" "$instructions"; then
    mkdir -p "${instructions%/*}"
    { printf '\\n\\n'; cat "$note"; } >>"$instructions"
fi
"""


def name_after(directory: str) -> str:
    letters = unicodedata.normalize("NFKD", directory).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", letters.lower())[:40].strip("-") or "pane"


@dataclass(frozen=True)
class PaneRequest:
    """Describes one pane to make, by its agent and its name."""

    config: AgentConfig
    name: str
    is_exact: bool = False
    """Whether a name that is taken is an error. Otherwise it gets a number."""


@dataclass(frozen=True)
class Provisioner:
    """Makes the panes of one start, from an upload that the user has agreed to."""

    client: Client
    shared: SharedConfig
    plan: Plan
    environment: ProjectEnvironment
    show: setup_commands.ShowStep
    progress: Progress
    show_event: Callable[[BuildEvent], object]

    def start(self, requests: Sequence[PaneRequest]) -> list[Pane]:
        """Make all of the panes or none. Their agents are not yet running."""
        first, *others = requests
        with ExitStack() as undo:
            undo.callback(self.shared.state.transfers.discard, self.plan)
            panes = [self._upload(first, undo)]
            # Fork before any home is filled, since one agent's login is not for another.
            panes += [self._fork(panes[0], request, undo) for request in others]
            for pane, request in zip(panes, requests, strict=True):
                self._finish(pane, request.config)
            undo.pop_all()
        return panes

    def replace(self, old: Pane, config: AgentConfig, *, may_lose_work: bool) -> Pane:
        """Make a whole new pane before deleting `old`, then give it the old name by a fork."""
        [temporary] = self.start([PaneRequest(config, f"{old.name[:100]}-new")])
        with ExitStack() as undo:
            undo.callback(_abandon, temporary)
            if not may_lose_work:  # The old agent may have made more changes meanwhile.
                old.require_applied()
            undo.pop_all()
        try:
            self.show(f"Deleting the old {old.name}")
            old.delete()
            with ExitStack() as undo:
                pane = self._fork(temporary, PaneRequest(config, old.name, is_exact=True), undo)
                self._finish(pane, config)
                undo.pop_all()
        except PinfoldError as error:
            message = f"{error.message} The new pane is there, as {temporary.name}."
            raise PinfoldError(message, code=error.code) from error
        temporary.delete()
        return pane

    def _upload(self, request: PaneRequest, undo: ExitStack) -> Pane:
        state, client, shared, plan = self.shared.state, self.client, self.shared, self.plan
        environment = self.environment
        snapshot = setups.prepared(client, shared, environment, plan, self.show, self.progress)
        image = None if snapshot else environment.image
        create = partial(Sandbox.create, image=image, snapshot=snapshot, client=client)
        pane = self._boot(request, create, undo)
        environment.make_room(pane.sandbox)
        state.transfers.upload(
            plan,
            pane.sandbox,
            name=pane.require_record().id,
            directory=environment.directory,
            history=shared.choices.history,
            progress=self.progress,
        )
        if snapshot:
            setups.put_back(pane.sandbox, environment.directory)
        environment.run_create_commands(pane.sandbox, self.show_event)
        return pane

    def _fork(self, source: Pane, request: PaneRequest, undo: ExitStack) -> Pane:
        pane = self._boot(request, source.sandbox.fork, undo)
        self.shared.state.transfers.open(source.require_record().id).fork(pane.require_record().id)
        return pane

    def _boot(self, request: PaneRequest, make: Callable[..., Sandbox], undo: ExitStack) -> Pane:
        state, project, agent = self.shared.state, self.shared.project, request.config.agent
        mounts = installs.installed(state, self.client, agent, self.environment, self.show)
        options = self.environment.settings(request.config.sandbox_options())
        names = self._names(request)
        record = PaneRecord(
            id=os.urandom(16).hex(),
            server=self.client.url,
            project=Tokens.current(client=self.client).project,
            name=request.name,
            agent=agent.name,
            root=str(project.root),
            choices=self.shared.choices,
        )
        options |= {"mounts": mounts, "tags": record.tags(finished=False)}
        while True:
            record = replace(record, name=next(names))
            self.show(f"Creating {record.name}")
            # The record comes first, so that this machine knows of every sandbox that it makes.
            record.save(state)
            try:
                sandbox = make(record.name, **options)
            except UnavailableError:
                raise  # The record stays, since the sandbox may have been made all the same.
            except PinfoldError as error:
                state.remove("panes", record.id)
                is_taken = isinstance(error, InvalidRequestError) and error.code == "name_taken"
                if request.is_exact or not is_taken:
                    raise
            else:
                undo.callback(_abandon, pane := Pane(state, sandbox, record))
                return pane

    def _names(self, request: PaneRequest) -> Iterator[str]:
        if request.is_exact:
            return iter([request.name])
        taken = {pane.name for pane in list_panes(self.shared.state, self.client)}
        numbered = (f"{request.name}-{number}" for number in itertools.count(2))
        return (name for name in itertools.chain([request.name], numbered) if name not in taken)

    def _finish(self, pane: Pane, config: AgentConfig) -> None:
        identity = personal.git_identity(self.shared.project.root)
        argv = ["sh", "-c", _FILL_HOME, "sh", *identity]
        pane.sandbox.run(argv, stdin=_archive(config.home_files()), cwd="/", check=True)
        if self.plan.held_back and (instructions := config.agent.instructions):
            note = f"{self.environment.directory}/{missing_files.NOTE}"
            argv = ["sh", "-c", _PASS_ON_NOTE, "sh", note, missing_files.HEADING, instructions]
            pane.sandbox.run(argv, cwd="/", check=True)
        self.environment.add_start_commands(pane.sandbox)
        pane.sandbox.update(tags=pane.require_record().tags(finished=True))


def _abandon(pane: Pane) -> None:
    """Delete a half-made pane. If that fails too, it stays in the list, to be removed there."""
    with suppress(PinfoldError):
        pane.delete()


def _archive(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o700 if content[:2] == b"#!" else 0o600
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
