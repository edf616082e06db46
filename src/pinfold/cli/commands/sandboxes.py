"""`ls`, `extend`, `stop`, `resume` and `rm`."""

from typing import Annotated

import typer

from pinfold.cli import options, storage_options
from pinfold.cli.batch import for_each
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, complain, counted, print_json, print_table, until
from pinfold.cli.drive_wait import when_drives_are_free
from pinfold.cli.endings import mention_ending, unexpected_ending
from pinfold.cli.unapplied import require_no_unapplied_work
from pinfold.model.units import format_size
from pinfold.sdk.sandbox.lifecycle import SnapshotsToDelete
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.storage.snapshots import Snapshot


def register(app: typer.Typer) -> None:
    for command in (ls, extend, stop, resume, rm):
        app.command()(command)


def ls(
    prefix: options.Prefix = None,
    tags: Annotated[
        list[str] | None,
        typer.Option("--tag", metavar="KEY=VALUE", help="Only those with this tag. Repeatable."),
    ] = None,
    quiet: options.Quiet = False,
    as_json: options.AsJson = False,
) -> None:
    """List sandboxes."""
    found = Sandbox.list(prefix=prefix, tags=options.parse_tags(tags), client=connect())
    if as_json:
        print_json([sandbox.info.raw for sandbox in found])
    elif quiet:
        for sandbox in found:
            print(sandbox.name)
    else:
        headings = ("NAME", "STATUS", "IMAGE", "CPUS", "MEMORY", "CREATED", "STOPS IN", "TAGS")
        print_table(headings, map(_row, found))


def _row(sandbox: Sandbox) -> tuple[str, ...]:
    info, ending = sandbox.info, unexpected_ending(sandbox)
    notes = [ending.code] if ending else []
    if info.files_expire_at:
        notes.append(f"files expire in {until(info.files_expire_at)}")
    return (
        info.name,
        f"{info.status} ({', '.join(notes)})" if notes else info.status,
        info.runtime or info.image or "",
        str(info.vcpus),
        format_size(info.memory),
        ago(info.created_at),
        until(info.expires_at) if info.expires_at and info.status == "running" else "",
        " ".join(f"{key}={value}" for key, value in info.tags.items()),
    )


def extend(
    name: options.Name,
    duration: Annotated[str, typer.Argument(metavar="DURATION", help="Such as 30m.")],
    as_json: options.AsJson = False,
) -> None:
    """Let a sandbox run for longer before it stops."""
    session = mention_ending(Sandbox.get(name, client=connect())).extend_timeout(duration)
    if as_json:
        print_json(session.raw)
    elif session.expires_at:
        print(f"{name} stops in {until(session.expires_at)}.")


def stop(names: options.Names) -> int:
    """Stop sandboxes, saving their files and committing their drives."""
    client = connect()
    return for_each(names, lambda name: mention_ending(Sandbox.get(name, client=client)).stop())


def resume(
    name: options.Name, wait: storage_options.Wait = None, as_json: options.AsJson = False
) -> None:
    """Start a stopped sandbox again, with the files that it had.

    Any command that needs it running does this too, but does not wait for a drive.
    """
    sandbox = mention_ending(Sandbox.get(name, client=connect()))
    session = when_drives_are_free(wait, sandbox.resume)
    if as_json:
        print_json(sandbox.info.raw)
    elif session.expires_at:
        print(f"{name} is running, and stops in {until(session.expires_at)}.")


def rm(
    names: options.Names,
    snapshots: Annotated[
        SnapshotsToDelete,
        typer.Option(
            "--snapshots", help="Which of their snapshots to delete too. Stops save automatic ones."
        ),
    ] = "automatic",
    force: Annotated[
        bool,
        typer.Option(
            "--force", "-f", help="Ignore missing ones, and delete an agent's unapplied work too."
        ),
    ] = False,
) -> int:
    """Stop sandboxes and remove them, but not their drives."""
    client = connect()

    def delete(name: str) -> None:
        sandbox = Sandbox.get(name, client=client)
        if not force and sandbox.info.status != "pending":
            require_no_unapplied_work(sandbox, client)
        sandbox.delete(snapshots=snapshots)
        if not sandbox.info.snapshot_id or snapshots == "none":
            return
        if kept := sum(1 for _ in Snapshot.list(sandbox=name, client=client)):
            complain(f"Kept {counted(kept, 'snapshot')}: see `pinfold snapshot ls {name}`.")

    return for_each(names, delete, missing_ok=force)
