"""`pinfold events` and `audit`."""

import itertools
import json
import sys
from datetime import datetime
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import counted, print_json, print_table, printable
from pinfold.sdk.admin.audit import Audit, AuditEntry
from pinfold.sdk.admin.events import Event, Events

OfSandbox = Annotated[
    str | None, typer.Option("--sandbox", metavar="NAME", help="Only those of this sandbox.")
]
_MOST = 1_000_000


def register(app: typer.Typer) -> None:
    for command in (events, audit):
        app.command()(command)


def events(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing.")] = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=0, help="How many past ones to show.")
    ] = 50,
    sandbox: OfSandbox = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines, for scripts.")] = False,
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
        print("The server has no such events. -f waits for some.", file=sys.stderr)
    coming = Events.follow(after=kept[-1].id if kept else "0", client=client) if follow else ()
    for event in itertools.chain(past, filter(wanted, coming)):
        line = f"{_local(event.time)}  {event.project or '-'}  {event.type:16}  {event.message}"
        print(json.dumps(event.raw) if as_json else printable(line), flush=True)


def audit(
    sandbox: OfSandbox = None,
    action: Annotated[
        str | None, typer.Option("--action", metavar="NAME", help="Such as command.run.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option("--subject", metavar="ID", help="Only by the token of this id.")
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", metavar="NAME", help="Such as a drive's name.")
    ] = None,
    request: Annotated[
        str | None, typer.Option("--request", metavar="ID", help="Only this request.")
    ] = None,
    limit: Annotated[
        int, typer.Option("--limit", "-n", metavar="N", min=1, max=_MOST, help="How many to show.")
    ] = 50,
    as_json: options.AsJson = False,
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
            print("There are older entries. -n shows more.", file=sys.stderr)
    else:
        print("The audit log has no such entries.", file=sys.stderr)


def _row(entry: AuditEntry) -> tuple[str, ...]:
    who = f"{entry.subject} ({entry.token_name})" if entry.token_name else entry.subject
    calls = counted(entry.raw["count"], "call") if "count" in entry.raw else None
    return (
        _local(entry.time),
        entry.project or "-",
        who,
        entry.address or "-",
        entry.action,
        " ".join(filter(None, (entry.target, entry.detail, calls))) or "-",
        str(entry.status),
    )


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
