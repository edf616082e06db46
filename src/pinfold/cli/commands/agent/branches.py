"""Gives each branch of a run on a directory a transfer of its own, forked from that of its source.

The agent knows no transfers, so a branch only names those that it comes from. Its own is made
before any of them is next used, which is as good as when the branch was made.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pinfold.agent import Run
from pinfold.agent.runs import store
from pinfold.cli.commands.agent import directory
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import DirectoryLink
from pinfold.workspace.transfer.state import LinkRecord


def link_branches() -> None:
    """Make the transfers that branches still lack."""
    for run in Run.list():
        sources = run._folder.header.get("upload_from", ())
        is_lacking = sources and not _find(name := run._folder.header["upload"])
        if is_lacking and (source := next(filter(None, map(_find, sources)), None)):
            source.fork(name)


def link_of(run: Run) -> DirectoryLink:
    """Return a run's transfer, unless its files have yet to follow its conversation."""
    if run._folder.is_rewinding():
        raise ConflictError(
            f"Run {run.id} is in the middle of a rewind. If that was cut short, give the command "
            f"again, or `pinfold agent resume {run.id}`."
        )
    link_branches()
    return directory.link_of(run)


def has_applied(link: DirectoryLink) -> bool:
    return bool(_record(link).moved)


@contextmanager
def undoing_for_branches(link: DirectoryLink) -> Iterator[None]:
    """Have an undo in the block hold too for the branches that inherited that apply, and no more.

    They would otherwise take its changes for applied, and never offer them again.
    """
    before, heirs = _record(link), []
    for run in Run.list():
        header = run._folder.header
        if link.name in header.get("upload_from", ()) and (own := _find(header["upload"])):
            record = _record(own)
            heirs += [own.name] if record.moved == before.moved and not record.undo else []
    yield
    if _record(link).moved != before.moved:
        for name in heirs:
            link.fork(name)


def _find(name: str) -> DirectoryLink | None:
    with suppress(NotFoundError):
        return LocalStore().transfers.take_over(store.home() / "transfers", name)
    return None


def _record(link: DirectoryLink) -> LinkRecord:
    return link._state.record(link.name)
