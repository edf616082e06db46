"""The `ls`, `extend`, `pause`, `stop`, `resume` and `rm` commands manage existing sandboxes."""

from typing import Annotated

from pinfold.cli.changes.unapplied import refusing_to_lose_work
from pinfold.cli.commands.sandboxes.shared import open_sandbox, when_drives_are_free
from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson, Name, Prefix, Quiet, Wait, parse_tags
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.display import (
    ago,
    counted,
    notify,
    print_json,
    print_names,
    print_table,
    span,
    until,
)
from pinfold.cli.output.hints import deadline_verb, mention_ending, unexpected_ending
from pinfold.cli.output.outcome import for_each
from pinfold.model.protocol.choices import SnapshotsToDelete
from pinfold.model.protocol.work_marks import PANE_TAG, may_hold_work
from pinfold.model.units import format_size
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.sdk.storage.snapshots import Snapshot
from pinfold.sdk.transport.client import Client

Names = Annotated[list[str], argument("NAME", "The names of the sandboxes.", known.sandboxes)]


def ls(
    prefix: Prefix = None,
    tags: Annotated[
        list[str] | None, option("--tag KEY=VALUE...", "List only those that have this tag.")
    ] = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """List sandboxes. The status shows if a crash, or a disk or drive limit, stopped one."""
    found = Sandbox.list(prefix=prefix, tags=parse_tags(tags), client=connect())
    if as_json:
        print_json([sandbox.info.raw for sandbox in found])
    elif quiet:
        print_names(sandbox.name for sandbox in found)
    else:
        headings = ("NAME", "STATUS", "IMAGE", "CPUS", "MEMORY", "CREATED", "STOPS IN", "TAGS")
        print_table(headings, map(_row, found))


def _row(sandbox: Sandbox) -> tuple[str, ...]:
    info = sandbox.info
    notes = [ending.code] if (ending := unexpected_ending(info)) else []
    if info.files_expire_at:
        notes.append(f"files expire in {until(info.files_expire_at)}")
    status = "paused" if info.paused else info.status
    return (
        info.name,
        f"{status} ({', '.join(notes)})" if notes else status,
        info.runtime or info.image or "",
        str(info.vcpus),
        format_size(info.memory),
        ago(info.created_at),
        until(info.expires_at) if info.expires_at and info.status == "running" else "",
        " ".join(f"{key}={value}" for key, value in info.tags.items()),
    )


def extend(
    name: Name,
    duration: Annotated[str, argument("DURATION", "How much time to add, such as 30m.")],
    as_json: AsJson = False,
) -> None:
    """Let a sandbox run for longer before it stops."""
    session = open_sandbox(name).extend_timeout(duration)
    if as_json:
        print_json(session.raw)
    elif session.expires_at:
        print(f"{name} stops in {until(session.expires_at)}.")


def pause(names: Names) -> int:
    """Stop pausable sandboxes with their processes saved, which carry on at the next resume."""
    client = connect()
    return for_each(names, lambda name: mention_ending(Sandbox.get(name, client=client)).pause())


def stop(names: Names) -> int:
    """Stop sandboxes, saving their files and committing their drives.

    A paused one loses its processes.
    """
    client = connect()
    return for_each(names, lambda name: mention_ending(Sandbox.get(name, client=client)).stop())


def resume(name: Name, wait: Wait = None, as_json: AsJson = False) -> None:
    """Start a stopped sandbox again with its files, or a paused one with its processes too.

    Any command that needs it running does this too, but does not wait for a drive.
    """
    sandbox = open_sandbox(name)
    session = when_drives_are_free(wait, sandbox.resume)
    info, ends = sandbox.info, deadline_verb(sandbox.info)
    if as_json:
        print_json(info.raw)
    elif info.idle:
        print(f"{name} is running, and {ends} once it has been idle for {span(info.idle)}.")
    elif session.expires_at:
        print(f"{name} is running, and {ends} in {until(session.expires_at)}.")


def rm(
    names: Names,
    snapshots: Annotated[
        SnapshotsToDelete,
        option("--snapshots", "Delete these of their snapshots too. Stops save automatic ones."),
    ] = "automatic",
    force: Annotated[
        bool, option("--force -f", "Ignore missing sandboxes, and delete unapplied work too.")
    ] = False,
) -> int:
    """Stop sandboxes and remove them, but not their drives.

    The sandbox of a pane or an agent run needs --force if it may hold work that was not applied.
    """
    client = connect()

    def delete(name: str) -> None:
        sandbox = Sandbox.get(name, client=client)
        if not force:
            _require_no_unapplied_work(sandbox, client)
        sandbox.delete(snapshots=snapshots)
        if not sandbox.info.snapshot_id or snapshots == "none":
            return
        if kept := sum(1 for _ in Snapshot.list(sandbox=name, client=client)):
            notify(f"Kept {counted(kept, 'snapshot')}: see `pinfold snapshot ls {name}`.")

    return for_each(names, delete, missing_ok=force)


def _require_no_unapplied_work(sandbox: Sandbox, client: Client) -> None:
    """Raise if deleting the sandbox may lose work. Only the machine that started it can check."""
    info = sandbox.info
    has_no_files = info.status in ("stopped", "failed") and info.snapshot_id is None
    if has_no_files or info.status == "pending" or not may_hold_work(info.name, info.tags):
        return
    # Panes and the agent take long to import, and most sandboxes belong to neither.
    with refusing_to_lose_work(info.name):
        if PANE_TAG in info.tags:
            from pinfold.panes.pane import find_pane
            from pinfold.workspace.projects.store import LocalStore

            find_pane(LocalStore(), client, info.name).require_applied()
        else:
            from pinfold.cli.commands.agent.directory import require_delivered, run_in

            require_delivered(run_in(sandbox), sandbox)
