"""Making panes: one upload, and a fork of that for each further agent."""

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
from pinfold.panes import installs, personal, setup_commands, setups
from pinfold.panes.agents import WORKSPACE
from pinfold.panes.pane import Pane, Record, list_panes
from pinfold.panes.recipe import Outfit, Recipe
from pinfold.panes.state import State
from pinfold.sdk.admin.tokens import Tokens
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.transport.client import Client
from pinfold.workspace.transfer import Plan, Progress

_FURNISH = """
set -e
tar -xmf - -C "$HOME"
[ -z "$1" ] || git config --global user.name "$1"
[ -z "$2" ] || git config --global user.email "$2"
"""


def name_after(directory: str) -> str:
    letters = unicodedata.normalize("NFKD", directory).encode("ascii", "ignore").decode()
    return re.sub(r"[^a-z0-9_]+", "-", letters.lower())[:40].strip("-") or "pane"


@dataclass(frozen=True)
class Order:
    outfit: Outfit
    name: str
    is_exact: bool = False
    """Or else a name that is taken gets a number."""


@dataclass(frozen=True)
class Provisioner:
    state: State
    client: Client
    recipe: Recipe
    plan: Plan
    say: setup_commands.Say
    progress: Progress

    def start(self, orders: Sequence[Order]) -> list[Pane]:
        """All of them or none. No agent is running yet."""
        first, *others = orders
        with ExitStack() as undo:
            undo.callback(self.state.transfers.discard, self.plan)
            panes = [self._upload(first, undo)]
            # Before any is furnished: one agent's login is not for another.
            panes += [self._fork(panes[0], order, undo) for order in others]
            for pane, order in zip(panes, orders, strict=True):
                self._finish(pane, order.outfit)
            undo.pop_all()
        return panes

    def replace(self, old: Pane, outfit: Outfit, *, may_lose_work: bool) -> Pane:
        """The new pane is whole before the old one goes. A fork then gives it the old name."""
        [stand_in] = self.start([Order(outfit, f"{old.name[:100]}-new")])
        with ExitStack() as undo:
            undo.callback(_abandon, stand_in)
            if not may_lose_work:  # Its agent has had all this time to do more.
                old.require_applied()
            undo.pop_all()
        try:
            self.say(f"Deleting the old {old.name}")
            old.delete()
            with ExitStack() as undo:
                pane = self._fork(stand_in, Order(outfit, old.name, is_exact=True), undo)
                self._finish(pane, outfit)
                undo.pop_all()
        except PinfoldError as error:
            message = f"{error.message} The new pane is there, as {stand_in.name}."
            raise PinfoldError(message, code=error.code) from error
        stand_in.delete()
        return pane

    def _upload(self, order: Order, undo: ExitStack) -> Pane:
        state, client, recipe, plan = self.state, self.client, self.recipe, self.plan
        snapshot = setups.prepared(state, client, recipe, plan, self.say, self.progress)
        image = None if snapshot else recipe.project.image
        create = partial(Sandbox.create, image=image, snapshot=snapshot, client=client)
        pane = self._boot(order, create, undo)
        state.transfers.upload(
            plan,
            pane.sandbox,
            name=pane.require_record().id,
            directory=WORKSPACE,
            history=recipe.choices.history,
            progress=self.progress,
        )
        if snapshot:
            setups.put_back(pane.sandbox)
        return pane

    def _fork(self, source: Pane, order: Order, undo: ExitStack) -> Pane:
        pane = self._boot(order, source.sandbox.fork, undo)
        self.state.transfers.open(source.require_record().id).fork(pane.require_record().id)
        return pane

    def _boot(self, order: Order, make: Callable[..., Sandbox], undo: ExitStack) -> Pane:
        state, project, agent = self.state, self.recipe.project, order.outfit.agent
        mounts = installs.installed(state, self.client, agent, project.image, self.say)
        options, names = order.outfit.sandbox_options(), self._names(order)
        record = Record(
            id=os.urandom(16).hex(),
            server=self.client.url,
            project=Tokens.current(client=self.client).project,
            name=order.name,
            agent=agent.name,
            root=str(project.root),
            choices=self.recipe.choices,
        )
        while True:
            record = replace(record, name=next(names))
            self.say(f"Creating {record.name}")
            # First, so that no sandbox is ever made that this machine does not know.
            record.save(state)
            try:
                tags = record.tags(finished=False)
                sandbox = make(record.name, mounts=mounts, tags=tags, **options)
            except UnavailableError:
                raise  # It may have been made all the same.
            except PinfoldError as error:
                state.remove("panes", record.id)
                is_taken = isinstance(error, InvalidRequestError) and error.code == "name_taken"
                if order.is_exact or not is_taken:
                    raise
            else:
                undo.callback(_abandon, pane := Pane(state, sandbox, record))
                return pane

    def _names(self, order: Order) -> Iterator[str]:
        if order.is_exact:
            return iter([order.name])
        taken = {pane.name for pane in list_panes(self.state, self.client)}
        numbered = (f"{order.name}-{number}" for number in itertools.count(2))
        return (name for name in itertools.chain([order.name], numbered) if name not in taken)

    def _finish(self, pane: Pane, outfit: Outfit) -> None:
        identity = personal.git_identity(self.recipe.project.root)
        argv = ["sh", "-c", _FURNISH, "sh", *identity]
        pane.sandbox.run(argv, stdin=_archive(outfit.home_files()), cwd="/", check=True)
        pane.sandbox.update(tags=pane.require_record().tags(finished=True))


def _abandon(pane: Pane) -> None:
    """If this fails too, the pane stays in the list, to be removed from there."""
    with suppress(PinfoldError):
        pane.delete()


def _archive(files: dict[str, bytes]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o700 if content[:2] == b"#!" else 0o600
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
