"""Runs the benchmarks, as root, and prints a table. It exits with 1 if any could not be run."""

import argparse
import sys
import traceback
from pathlib import Path

from benchmarks import (
    agent,
    builds,
    cli,
    dockerfiles,
    microvm,
    neighbour,
    network,
    panes,
    pausing,
    rate,
    scale,
    start,
    storage,
    throughput,
    transfer,
    upkeep,
)
from benchmarks.chart import chart
from benchmarks.installation import installation
from benchmarks.report import Run, table
from benchmarks.timing import progress

BENCHMARKS = {
    "start": start.measure,
    "rate": rate.measure,
    "neighbour": neighbour.measure,
    "throughput": throughput.measure,
    "builds": builds.measure,
    "dockerfiles": dockerfiles.measure,
    "cli": cli.measure,
    "storage": storage.measure,
    "network": network.measure,
    "agent": agent.measure,
    "microvm": microvm.measure,
    "transfer": transfer.measure,
    "scale": scale.measure,
    "panes": panes.measure,
    "pausing": pausing.measure,
    "upkeep": upkeep.measure,
}


def main() -> int:
    options = _parse_options()
    if options.saved:
        runs = [Run.load(path) for path in options.saved]
    else:
        runs = [_run(options.names or list(BENCHMARKS), options.rounds, options.json)]
    print(table(runs))
    if options.chart:
        options.chart.write_text(chart(runs))
    return any(run.failures for run in runs)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; by default, all")
    add("--rounds", type=int, default=100, help="for quick work; slow work gets a share of them")
    add("--json", type=Path, metavar="FILE", help="also save the results and the machine's details")
    add("--chart", type=Path, metavar="FILE", help="also draw the targets, as SVG")
    add(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="run nothing, and report the median of these saved runs",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.saved and (options.names or options.json):
        parser.error("--from runs nothing, so it takes no NAME and no --json")
    for path in options.saved or ():
        if not path.is_file():
            parser.error(f"there is no file {path}")
    for path in filter(None, (options.json, options.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no directory {path.parent}")
    return options


def _run(names: list[str], rounds: int, json_path: Path | None) -> Run:
    run = Run.begin()
    for number, name in enumerate(names, 1):
        progress(f"{name} ({number} of {len(names)})")
        try:
            with installation() as pinfold:
                # One by one, so that a benchmark that yields them keeps those before a failure.
                for row in BENCHMARKS[name](pinfold, rounds):
                    run.rows.append(row)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            run.failures[name] = f"{type(error).__name__}: {error}"
        finally:
            if json_path:
                run.save(json_path)
    return run


sys.exit(main())
