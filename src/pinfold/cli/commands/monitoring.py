"""The `events`, `audit` and `capacity` commands show what the server is doing and has done."""

import itertools
import json
from datetime import datetime
from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson, AsJsonLines, Follow
from pinfold.cli.options.declare import option
from pinfold.cli.output.display import counted, print_json, print_stderr, print_table, printable
from pinfold.model.units import format_size
from pinfold.sdk.admin.audit import Audit, AuditEntry
from pinfold.sdk.admin.capacity import read_capacity
from pinfold.sdk.admin.events import Event, Events
from pinfold.sdk.values import Json

OfSandbox = Annotated[str | None, option("--sandbox NAME", "Show only those of this sandbox.")]
_MOST = 1_000_000
_QUOTAS = ("sessions", "vcpus", "memory", "sandboxes", "drives", "storage")


def events(
    follow: Follow = False,
    limit: Annotated[int, option("--limit -n N", "Show this many past events.", min=0)] = 50,
    sandbox: OfSandbox = None,
    as_json: AsJsonLines = False,
) -> None:
    """Show what has happened to sandboxes, drives, snapshots and tokens, oldest first.

    The server keeps its latest events until it restarts. `pinfold audit` goes back further.
    """

    def wanted(event: Event) -> bool:
        return sandbox in (None, event.sandbox) or event.type == "events.dropped"

    client = connect()
    kept = Events.list(client=client)
    past = [*filter(wanted, kept)][-limit:] if limit else []
    if not (past or follow or as_json):
        print_stderr("The server has no such events. -f waits for some.")
    coming = Events.follow(after=kept[-1].id if kept else "0", client=client) if follow else ()
    for event in itertools.chain(past, filter(wanted, coming)):
        line = f"{_local(event.time)}  {event.project or '-'}  {event.type:16}  {event.message}"
        print(json.dumps(event.raw) if as_json else printable(line), flush=True)


def audit(
    sandbox: OfSandbox = None,
    action: Annotated[
        str | None, option("--action NAME", "Show only this action, such as command.run.")
    ] = None,
    subject: Annotated[
        str | None, option("--subject ID", "Show only what the token with this id did.")
    ] = None,
    target: Annotated[
        str | None, option("--target NAME", "Show only what was done to this, such as a drive.")
    ] = None,
    request: Annotated[str | None, option("--request ID", "Show only this request.")] = None,
    limit: Annotated[int, option("--limit -n N", "Show this many entries.", min=1, max=_MOST)] = 50,
    as_json: AsJson = False,
) -> None:
    """Show who did what, newest first."""
    found = Audit.list(
        sandbox=sandbox,
        action=action,
        subject=subject,
        target=target,
        request_id=request,
        client=connect(),
    )
    entries = [*itertools.islice(found, limit)]
    if as_json:
        print_json([each.raw for each in entries])
    elif entries:
        headings = ("TIME", "PROJECT", "WHO", "ADDRESS", "ACTION", "TARGET", "STATUS")
        print_table(headings, map(_row, entries))
        if next(found, None):
            print_stderr("There are older entries. -n shows more.")
    else:
        print_stderr("The audit log has no such entries.")


def _row(entry: AuditEntry) -> tuple[object, ...]:
    who = f"{entry.subject} ({entry.token_name})" if entry.token_name else entry.subject
    calls = counted(entry.raw["count"], "call") if "count" in entry.raw else None
    target = " ".join(filter(None, (entry.target, entry.detail, calls))) or None
    project, address = entry.project or None, entry.address or None
    return _local(entry.time), project, who, address, entry.action, target, entry.status


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def capacity(as_json: AsJson = False) -> None:
    """Show how full the machine is, and each project's use of its quotas.

    Without an operator's token, only your project's quotas are shown.
    """
    report = read_capacity(connect())
    if as_json:
        print_json(report)
        return
    if machine := report.get("machine"):
        print(f"Sessions:  {_share(machine, 'sessions')}, and {machine['waiting']:,} waiting")
        print(f"Memory:    {_share(machine, 'memory')}")
        print(f"Processes: {_share(machine, 'processes')}")
        available, reserve = machine["hostAvailableBytes"], machine["reserveBytes"]
        print(f"Host:      {format_size(available)} available, {format_size(reserve)} reserved")
        if shortage := machine.get("shortage"):
            print(printable(f"The server is full. {shortage}"))
        print()
    rows = [
        (each["project"], *(_share(each, key) for key in _QUOTAS)) for each in report["projects"]
    ]
    print_table(("PROJECT", *map(str.upper, _QUOTAS)), rows)


def _share(holder: Json, key: str) -> str:
    shown = format_size if key in ("memory", "storage") else "{:,}".format
    amounts = holder[key]
    return " of ".join(shown(amounts[each]) for each in ("used", "limit") if each in amounts)
