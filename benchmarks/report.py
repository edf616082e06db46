"""The results of runs, as JSON and as a table."""

import dataclasses
import json
import os
import platform
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from benchmarks.rows import AnyRow, RateRow, Row, SizeRow, missed, significant

_KINDS = {"time": Row, "rate": RateRow, "size": SizeRow}
_COLUMNS = ("Work", "Contender", "Median", "p95", "Ratio", "Target", "Rate")


@dataclass(frozen=True)
class Run:
    started: str
    machine: dict[str, str]
    rows: list[AnyRow] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each benchmark that did not finish."""

    @classmethod
    def begin(cls) -> Self:
        return cls(time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), _describe_machine())

    @classmethod
    def load(cls, path: Path) -> Self:
        document = json.loads(path.read_text())
        rows = [_KINDS[row.pop("kind")](**row) for row in document["rows"]]
        return cls(**document | {"rows": rows})

    def save(self, path: Path) -> None:
        names = {kind: name for name, kind in _KINDS.items()}
        rows = [{"kind": names[type(row)], **dataclasses.asdict(row)} for row in self.rows]
        path.write_text(json.dumps(dataclasses.asdict(self) | {"rows": rows}, indent=2) + "\n")


def repeats(runs: Sequence[Run]) -> list[list[AnyRow]]:
    """Each row as every run has it, best first."""
    alike: dict[tuple[str, str], list[AnyRow]] = {}
    for run in runs:
        for row in run.rows:
            alike.setdefault((row.work, row.contender), []).append(row)
    return [sorted(rows, key=lambda row: (row.figure, _time(row))) for rows in alike.values()]


def middle(rows: Sequence[AnyRow]) -> AnyRow:
    """Of an even number, the worse of the two."""
    return rows[len(rows) // 2]


def table(runs: Sequence[Run]) -> str:
    """In Markdown."""
    cells = [_COLUMNS, *(_cells(middle(rows)) for rows in repeats(runs))]
    columns = [column for column in zip(*cells, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = [f"| {' | '.join(line)} |" for line in zip(*padded, strict=True)]
    lines[1:1] = [re.sub(r"[^|]", "-", heading) for heading in lines[:1]]
    for run in runs:
        lines += ["", f"{run.started}: " + ", ".join(f"{k} {v}" for k, v in run.machine.items())]
        lines += [f"FAILED {name}: {error}" for name, error in run.failures.items()]
    return "\n".join(lines)


def _time(row: AnyRow) -> float:
    return row.median_ms if isinstance(row, Row) else 0


def _cells(row: AnyRow) -> tuple[str, ...]:
    verdict = "MISSED" if missed(row) else "met"
    target = "" if row.target is None else f"{row.spell(row.target)}, {verdict}"
    if isinstance(row, SizeRow):
        return row.work, row.contender, row.spell(row.megabytes), "", "", target, ""
    times = (f"{significant(each)} ms" for each in (row.median_ms, row.p95_ms))
    rate = f"{row.per_second:,.0f} {row.unit}/s" if isinstance(row, RateRow) else ""
    return row.work, row.contender, *times, row.spell(row.ratio), target, rate


def _describe_machine() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{memory / (1 << 30):.0f} GiB",
        "load": f"{os.getloadavg()[0]:.1f}",
        "kernel": platform.release(),
        "cgroup": "v2" if Path("/sys/fs/cgroup/cgroup.controllers").exists() else "v1",
        "runc": _first_line("runc", "--version").removeprefix("runc version "),
        "Python": platform.python_version(),
        "commit": _first_line("git", "-C", str(Path(__file__).parent), "describe", "--always"),
    }


def _first_line(*argv: str) -> str:
    try:
        return subprocess.check_output(argv, text=True, stderr=subprocess.DEVNULL).split("\n")[0]
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
