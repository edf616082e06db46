"""`snapshot ...`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from pinfold.cli import archives, options, storage_options
from pinfold.cli.batch import confirm, for_each
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, print_json, print_table, until
from pinfold.cli.endings import mention_ending
from pinfold.cli.unapplied import require_no_work_in_snapshot
from pinfold.model.errors import NotFoundError
from pinfold.model.units import format_size
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.storage.snapshots import Snapshot, SnapshotInfo
from pinfold.sdk.transport.client import Client

Id = Annotated[str, typer.Argument(metavar="ID", help="From `pinfold snapshot ls`.")]

_HEADINGS = ("ID", "SANDBOX", "ORIGIN", "SIZE", "CREATED", "EXPIRES IN", "CURRENT FOR")


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Manage snapshots of sandboxes' files.", no_args_is_help=True)
    for command in (create, ls, tree, rm, rollback, export):
        group.command()(command)
    group.command("import")(import_archive)
    app.add_typer(group, name="snapshot")


def create(
    name: options.Name,
    stop: Annotated[bool, typer.Option("--stop", help="Also stop the sandbox.")] = False,
    expiration: Annotated[
        str | None,
        typer.Option(
            "--expiration",
            metavar="DURATION|never",
            parser=storage_options.expiration,
            help="Delete it once unused for this long. Unless set elsewhere, never.",
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Save a sandbox's files and print the snapshot's id.

    The sandbox runs on, and its drives are left out.
    """
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    _announce(sandbox.snapshot(stop=stop, expiration=expiration), as_json)


def ls(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="NAME", help="Only those of this sandbox.", autocompletion=known.sandboxes
        ),
    ] = None,
    deleted: Annotated[bool, typer.Option("--all", "-a", help="Also deleted ones.")] = False,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """List snapshots, newest first."""
    client = connect()
    found = (each.info for each in Snapshot.list(sandbox=name, deleted=deleted, client=client))
    if as_json:
        print_json([info.raw for info in found])
    elif quiet:
        for info in found:
            print(info.id)
    else:
        users = _users(client)
        print_table(_HEADINGS, ((info.id, *_details(info, users)) for info in found))


def tree(
    which: Annotated[
        str,
        typer.Argument(
            metavar="ID|NAME", help="A snapshot, or a sandbox.", autocompletion=known.sandboxes
        ),
    ],
    as_json: options.AsJson = False,
) -> None:
    """Show which snapshots descend from which, oldest first."""
    client = connect()
    family = _snapshot_of(which, client).tree()
    if as_json:
        print_json([info.raw for info in family])
        return
    users = _users(client)
    rows = zip(_branches(family), family, strict=True)
    print_table(_HEADINGS, ((lead + info.id, *_details(info, users)) for lead, info in rows))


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
    """What to draw before each. Only a fork in the line indents, so a long one stays narrow."""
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


def _users(client: Client) -> dict[str | None, list[str]]:
    """By snapshot, the sandboxes that would resume from it."""
    users: dict[str | None, list[str]] = {}
    for sandbox in Sandbox.list(client=client):
        users.setdefault(sandbox.info.snapshot_id, []).append(sandbox.name)
    return users


def _details(info: SnapshotInfo, users: dict[str | None, list[str]]) -> tuple[str, ...]:
    if info.status == "deleted":
        size, expires = "deleted", "-"
    else:
        size = format_size(info.size)
        expires = until(info.expires_at) if info.expires_at else "never"
    used_by = " ".join(users.get(info.id, ()))
    return info.sandbox or "-", info.origin, size, ago(info.created_at), expires, used_by


def rm(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="The snapshots.")],
    yes: options.Yes = False,
    force: Annotated[
        bool,
        typer.Option("--force", "-f", help="Do not ask, and delete an agent's unapplied work too."),
    ] = False,
) -> int:
    """Delete snapshots."""
    client = connect()
    users = {} if force else _users(client)

    def delete(snapshot_id: str) -> None:
        snapshot = Snapshot.get(snapshot_id, client=client)
        if snapshot.info.status != "deleted" and (names := users.get(snapshot.id)):
            for name in names:
                require_no_work_in_snapshot(snapshot.id, Sandbox.get(name, client=client))
            if not yes:
                confirm(f"{', '.join(names)} would resume from {snapshot.id}. Delete it anyway?")
        snapshot.delete()

    return for_each(ids, delete)


def rollback(name: options.Name, snapshot_id: Id, as_json: options.AsJson = False) -> None:
    """Return a sandbox's files to a snapshot.

    This stops the sandbox, and its next command resumes it. The files that it had are kept as
    another snapshot. Drives are not rolled back.
    """
    sandbox = Sandbox.get(name, client=connect())
    before = sandbox.rollback(snapshot_id)
    if as_json:
        print_json({"sandbox": sandbox.info.raw, "previous": before and before.info.raw})
        return
    print(f"{name} will resume from {snapshot_id}.")
    if before and before.id != snapshot_id and before.info.status != "deleted":
        print(f"To undo: pinfold snapshot rollback {name} {before.id}")


def export(snapshot_id: Id, file: archives.Destination = "-") -> None:
    """Write a snapshot, with its image, to an archive."""
    destination = archives.destination(file)
    Snapshot.get(snapshot_id, client=connect()).export(destination)


def import_archive(file: archives.Source, as_json: options.AsJson = False) -> None:
    """Make a new snapshot from an archive and print its id."""
    _announce(Snapshot.import_archive(archives.source(file), client=connect()), as_json)


def _announce(snapshot: Snapshot, as_json: bool) -> None:
    if as_json:
        print_json(snapshot.info.raw)
    else:
        print(snapshot.id)
