"""`capacity`."""

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json, print_table, printable
from pinfold.model.units import format_size
from pinfold.sdk.admin.capacity import read_capacity
from pinfold.sdk.values import Json

_QUOTAS = ("sessions", "vcpus", "memory", "sandboxes", "drives", "storage")


def register(app: typer.Typer) -> None:
    app.command()(capacity)


def capacity(as_json: options.AsJson = False) -> None:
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
