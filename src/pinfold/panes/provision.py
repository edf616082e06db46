"""Makes panes: the first from an upload, and each further one as a fork of the first."""

import io
import itertools
import os
import re
import tarfile
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

from pinfold.model.errors import InvalidRequestError, PinfoldError, UnavailableError
from pinfold.panes import installs
from pinfold.panes.config import AgentConfig
from pinfold.panes.pane import Pane, PaneRecord, list_panes
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.mounts import Mounts
from pinfold.workspace import missing_files
from pinfold.workspace.projects.provision import Provisioner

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
    mounts: Mounts | None = None
    """The drives to mount in place of those of the configuration."""


class PaneMaker:
    """Makes the panes of one start."""

    def __init__(self, provisioner: Provisioner) -> None:
        self._provisioner, self._shared = provisioner, provisioner.config

    def start(self, requests: Sequence[PaneRequest]) -> list[Pane]:
        """Make all of the panes or none. Their agents are not yet running."""
        first, *others = requests
        with ExitStack() as undo:
            panes = [self._boot(first, undo)]
            self._provisioner.fill(panes[0].sandbox, panes[0].require_record().id)
            # Fork before any home is filled, since one agent's login is not for another.
            panes += [self._fork(panes[0], request, undo) for request in others]
            for pane, request in zip(panes, requests, strict=True):
                self._finish(pane, request.config)
            undo.pop_all()
        return panes

    def replace(self, old: Pane, config: AgentConfig, *, may_lose_work: bool) -> Pane:
        """Make a whole new pane before deleting `old`, then give it the old name by a fork."""
        # A drive has one running writer, so the two panes may have to take turns.
        if self._shared.writes_drives and not old.is_missing:
            old.sandbox.stop()
        [temporary] = self.start([PaneRequest(config, f"{old.name[:100]}-new")])
        with ExitStack() as undo:
            undo.callback(_abandon, temporary)
            if self._shared.writes_drives:
                temporary.sandbox.stop()
            if not may_lose_work:  # The old agent may have made more changes meanwhile.
                old.require_applied()
            undo.pop_all()
        try:
            self._provisioner.show(f"Deleting the old {old.name}")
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

    def _fork(self, source: Pane, request: PaneRequest, undo: ExitStack) -> Pane:
        pane = self._boot(request, undo, source.sandbox)
        self._shared.state.transfers.open(source.require_record().id).fork(pane.require_record().id)
        return pane

    def _boot(self, request: PaneRequest, undo: ExitStack, like: Sandbox | None = None) -> Pane:
        provisioner, shared, agent = self._provisioner, self._shared, request.config.agent
        state, client, choices = shared.state, shared.client, request.config.choices
        environment = provisioner.start  # Any set-up runs now, before there is a record.
        installed = installs.installed(state, client, agent, environment, provisioner.show)
        options = request.config.sandbox_options()
        mounts = options.get("mounts") if request.mounts is None else request.mounts
        names = self._names(request)
        record = PaneRecord(
            id=os.urandom(16).hex(),
            server=client.url,
            project=Tokens.current(client=client).project,
            name=request.name,
            agent=agent.name,
            root=str(shared.project.root),
            choices=replace(choices, picked=[*choices.picked, *provisioner.picked]),
        )
        options["mounts"] = {**(mounts or {}), **installed}
        options["tags"] = self._tags(record, finished=False)
        while True:
            record = replace(record, name=next(names))
            # The record comes first, so that this machine knows of every sandbox that it makes.
            record.save(state)
            try:
                sandbox = provisioner.create(record.name, options, like)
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

    def _tags(self, record: PaneRecord, *, finished: bool) -> dict[str, str]:
        return {**(self._shared.settings.get("tags") or {}), **record.tags(finished=finished)}

    def _names(self, request: PaneRequest) -> Iterator[str]:
        if request.is_exact:
            return iter([request.name])
        taken = {pane.name for pane in list_panes(self._shared.state, self._shared.client)}
        numbered = (f"{request.name}-{number}" for number in itertools.count(2))
        return (name for name in itertools.chain([request.name], numbered) if name not in taken)

    def _finish(self, pane: Pane, config: AgentConfig) -> None:
        provisioner, unpack = self._provisioner, ["sh", "-c", 'tar -xmf - -C "$HOME"']
        pane.sandbox.run(unpack, stdin=_archive(config.home_files()), cwd="/", check=True)
        if provisioner.plan.held_back and (instructions := config.agent.instructions):
            note = f"{provisioner.environment.directory}/{missing_files.NOTE}"
            argv = ["sh", "-c", _PASS_ON_NOTE, "sh", note, missing_files.HEADING, instructions]
            pane.sandbox.run(argv, cwd="/", check=True)
        provisioner.finish(pane.sandbox)
        pane.sandbox.update(tags=self._tags(pane.require_record(), finished=True))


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
