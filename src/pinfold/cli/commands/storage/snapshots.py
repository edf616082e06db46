"""The `snapshot` commands save a sandbox's files, and go back to them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

from pinfold.cli.changes.unapplied import require_no_work_in_snapshot
from pinfold.cli.commands.sandboxes.shared import get_sandbox, open_sandbox
from pinfold.cli.connect import connect
from pinfold.cli.options import archives, known
from pinfold.cli.options.common import AsJson, Name, Yes
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import (
    ago,
    print_json,
    print_names,
    print_record,
    print_table,
    until,
)
from pinfold.cli.output.outcome import for_each
from pinfold.cli.output.questions import confirm
from pinfold.model.errors import NotFoundError
from pinfold.model.units import format_size
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.snapshots import Snapshot, SnapshotInfo, sandboxes_resuming
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import blocking_api

Id = Annotated[str, argument("ID", "The snapshot's id, from `pinfold snapshot ls`.")]

_HEADINGS = ("ID", "SANDBOX", "ORIGIN", "SIZE", "CREATED", "EXPIRES IN", "CURRENT FOR")


def create(
    name: Name,
    stop: Annotated[bool, option("--stop", "Stop the sandbox too.")] = False,
    with_memory: Annotated[
        bool, option("--with-memory", "Save its processes too. It must be pausable.")
    ] = False,
    expiration: Annotated[
        str | None,
        option(
            "--expiration DURATION|never",
            "Delete it once it has gone unused for this long. Unless set elsewhere, that is never.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save a sandbox's files and print the snapshot's id.

    The sandbox runs on, and its drives are left out.
    """
    snapshot = open_sandbox(name).snapshot(
        stop=stop, expiration=expiration, with_memory=with_memory
    )
    print_record(snapshot.info, snapshot.id, as_json)


def ls(
    name: Annotated[
        str | None, argument("NAME", "List only the snapshots of this sandbox.", known.sandboxes)
    ] = None,
    deleted: Annotated[bool, option("--all -a", "List deleted snapshots too.")] = False,
    quiet: Annotated[bool, option("--quiet -q", "Print only the ids, one to a line.")] = False,
    as_json: AsJson = False,
) -> None:
    """List snapshots, newest first."""
    client = connect()
    found = (each.info for each in Snapshot.list(sandbox=name, deleted=deleted, client=client))
    if as_json:
        print_json([info.raw for info in found])
    elif quiet:
        print_names(info.id for info in found)
    else:
        listed = [*found]
        resumers = _resumers([info.id for info in listed], client)
        print_table(_HEADINGS, ((info.id, *_details(info, resumers)) for info in listed))


def tree(
    which: Annotated[str, argument("ID|NAME", "A snapshot, or a sandbox.", known.sandboxes)],
    as_json: AsJson = False,
) -> None:
    """Show which snapshots descend from which, oldest first."""
    client = connect()
    family = _snapshot_of(which, client).tree()
    if as_json:
        print_json([info.raw for info in family])
        return
    resumers = _resumers([info.id for info in family], client)
    rows = zip(_branches(family), family, strict=True)
    print_table(_HEADINGS, ((lead + info.id, *_details(info, resumers)) for lead, info in rows))


def _snapshot_of(which: str, client: Client) -> Snapshot:
    try:
        snapshot_id = Sandbox.get(which, client=client).info.snapshot_id
    except NotFoundError:
        if not which.startswith("snap_"):
            raise
        snapshot_id = which
    if snapshot_id is None:
        raise NotFoundError(f"Sandbox {which} has no snapshot yet.")
    return Snapshot.get(snapshot_id, client=client)


def _branches(family: Sequence[SnapshotInfo]) -> Iterator[str]:
    """Yield the tree prefix of each snapshot's row. Only branches indent, to keep it narrow."""
    children = Counter(info.parent_id for info in family)
    left = children.copy()
    indents: dict[str | None, str] = {}
    for info in family:
        indent = indents.get(info.parent_id, "")
        left[info.parent_id] -= 1
        if children[info.parent_id] == 1:
            lead, below = "", ""
        else:
            lead, below = ("|- ", "|  ") if left[info.parent_id] else ("`- ", "   ")
        indents[info.id] = indent + below
        yield indent + lead


def _resumers(snapshot_ids: Sequence[str], client: Client) -> dict[str, list[str]]:
    return finish(sandboxes_resuming(blocking_api(client), snapshot_ids))


def _details(info: SnapshotInfo, resumers: dict[str, list[str]]) -> tuple[str, ...]:
    if info.status == "deleted":
        size, expires = "deleted", "-"
    else:
        size = format_size(info.size) + (" with memory" if info.memory_size else "")
        expires = until(info.expires_at) if info.expires_at else "never"
    used_by = " ".join(resumers[info.id])
    return info.sandbox or "-", info.origin, size, ago(info.created_at), expires, used_by


def rm(
    ids: Annotated[list[str], argument("ID", "The snapshots to delete.")],
    yes: Yes = False,
    force: Annotated[
        bool, option("--force -f", "Do not ask, and delete an agent's unapplied work too.")
    ] = False,
) -> int:
    """Delete snapshots.

    On a terminal, it asks first if a sandbox would resume from one. The one that a stopped pane or
    agent run would resume from needs --force.
    """
    client = connect()

    def delete(snapshot_id: str) -> None:
        snapshot = Snapshot.get(snapshot_id, client=client)
        may_matter = not force and snapshot.info.status != "deleted"
        if may_matter and (names := _resumers([snapshot.id], client)[snapshot.id]):
            for name in names:
                require_no_work_in_snapshot(snapshot.id, Sandbox.get(name, client=client))
            if not yes:
                confirm(f"{', '.join(names)} would resume from {snapshot.id}. Delete it anyway?")
        snapshot.delete()

    return for_each(ids, delete)


def rollback(name: Name, snapshot_id: Id, as_json: AsJson = False) -> None:
    """Return a sandbox's files to a snapshot, and print how to undo that.

    This stops the sandbox, and its next command resumes it. The files that it had are kept as
    another snapshot. Drives are not rolled back.
    """
    sandbox = get_sandbox(name)
    before = sandbox.rollback(snapshot_id)
    if as_json:
        print_json({"sandbox": sandbox.info.raw, "previous": before and before.info.raw})
        return
    print(f"{name} will resume from {snapshot_id}.")
    if before and before.id != snapshot_id and before.info.status != "deleted":
        print(f"To undo: pinfold snapshot rollback {name} {before.id}")


def export(snapshot_id: Id, file: archives.Destination = "-") -> None:
    """Write a snapshot, with its image, to an archive, by default on stdout."""
    destination = archives.destination(file)
    Snapshot.get(snapshot_id, client=connect()).export(destination)


def import_(file: archives.Source, as_json: AsJson = False) -> None:
    """Make a new snapshot from an archive and print its id."""
    snapshot = Snapshot.import_archive(archives.source(file), client=connect())
    print_record(snapshot.info, snapshot.id, as_json)


snapshot = Group(
    "Manage snapshots of sandboxes' files.", create, ls, tree, rm, rollback, export, import_
)
