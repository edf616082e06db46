"""The `df` and `gc` commands show and free the server's disk space."""

from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import option
from pinfold.cli.output.display import counted, print_json, print_table, printable
from pinfold.model.units import format_size
from pinfold.sdk.admin.events import Events
from pinfold.sdk.storage.usage import Garbage, ItemUsage, ProjectUsage, Storage

_ITEMS_SHOWN = 20
_LEVELS = {
    "low": "The disk is nearly full, so new work is refused.",
    "critical": "The disk is full, so sandboxes are being stopped.",
}


def df(
    everything: Annotated[
        bool, option("--all -a", f"List every item, and not only the {_ITEMS_SHOWN} largest.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the storage driver, the free space, what uses the disk, and what is near its limit.

    Use is listed by project, drive, snapshot and sandbox. Data that several things share is counted
    in each, so the parts can exceed the whole.
    """
    client = connect()
    usage = Storage.usage(client=client)
    warnings = Events.warnings(client=client)
    if as_json:
        print_json({**usage.raw, "warnings": [each.raw for each in warnings]})
        return
    room = f"{format_size(usage.used)} used, {format_size(usage.free)} free"
    print(printable(f"Driver {usage.driver}: {room}. {_LEVELS.get(usage.level, '')}".strip()))
    if usage.projects:
        print()
        headings = ("PROJECT", "DRIVES", "SNAPSHOTS", "SANDBOXES", "IMAGES", "BUILD CACHE")
        print_table(headings, map(_project_row, usage.projects))
    if shown := usage.items if everything else usage.items[:_ITEMS_SHOWN]:
        print()
        columns = ("KIND", "NAME", "PROJECT", "SIZE", "LIMIT", "VERSIONS", "SANDBOX", "OUTPUT")
        print_table(columns, map(_item_row, shown))
    if hidden := len(usage.items) - len(shown):
        print(f"--all shows {hidden:,} more.")
    if warnings:
        print()
    for warning in warnings:
        elsewhere = len(usage.projects) > 1 and warning.kind in ("drive", "sandbox")
        where = f" in project {warning.project}" if elsewhere else ""
        print(printable(f"Warning{where}: {warning.message}"))


def _project_row(each: ProjectUsage) -> tuple[str, ...]:
    sizes = each.drives, each.snapshots, each.sandboxes, each.images, each.build_cache
    return each.project, *map(format_size, sizes)


def _item_row(each: ItemUsage) -> tuple[object, ...]:
    sizes = each.size, each.limit, each.output
    size, limit, output = (None if one is None else format_size(one) for one in sizes)
    return each.kind, each.name, each.project, size, limit, each.versions, each.sandbox, output


def gc(
    dry_run: Annotated[bool, option("--dry-run -n", "List it, and remove nothing.")] = False,
    build_cache: Annotated[bool, option("--build-cache", "Empty the build cache too.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove what has expired, or is no longer used.

    The server also does this by itself from time to time.
    """
    removed = Storage.gc(dry_run=dry_run, build_cache=build_cache, client=connect())
    if as_json:
        print_json([each.raw for each in removed])
    elif not removed:
        print("Nothing to remove.")
    else:
        print_table(("KIND", "NAME", "PROJECT", "SIZE", "REASON"), map(_garbage_row, removed))
        total = f"{counted(len(removed), 'item')}, {format_size(sum(e.size for e in removed))}"
        print(f"{'Would remove' if dry_run else 'Removed'} {total}.")


def _garbage_row(each: Garbage) -> tuple[str, ...]:
    return each.kind, each.name, each.project or "-", format_size(each.size), each.reason
