"""Runs the benchmarks, as root, and prints a table or JSON."""

import argparse
import dataclasses
import json

from benchmarks import agent, microvm, network, start, storage, transfer
from benchmarks.installation import installation

BENCHMARKS = {
    "start": start.measure,
    "storage": storage.measure,
    "network": network.measure,
    "agent": agent.measure,
    "microvm": microvm.measure,
    "transfer": transfer.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")

    rows = []
    for name in options.names or BENCHMARKS:
        with installation() as pinfold:
            rows += BENCHMARKS[name](pinfold, options.rounds)
    if options.json:
        print(json.dumps([dataclasses.asdict(row) for row in rows], indent=2))
        return
    print("| Work | Contender | Median | p95 | Ratio | Rate |\n|---|---|---|---|---|---|")
    for row in rows:
        times = f"{row.median_ms:,.1f} ms | {row.p95_ms:,.1f} ms"
        rate = f"{row.per_second:,.0f} {row.unit}/s" if isinstance(row, network.RateRow) else ""
        print(f"| {row.work} | {row.contender} | {times} | {row.ratio:.3g} | {rate} |")


main()
