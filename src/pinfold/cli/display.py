"""Output for people and for scripts. Whatever is shown may have been written by a sandbox."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from pinfold.model.units import SECOND_MS, format_duration

_UNLIMITED_WIDTH = 1_000_000


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def complain(message: str) -> None:
    with suppress(OSError):  # The terminal may have hung up, with clean-up still to do.
        print(f"pinfold: {printable(message)}", file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A line to a row, however narrow the terminal: names and ids are there to be copied."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=_UNLIMITED_WIDTH)
    with console.capture() as drawn:
        console.print(table)
    for line in drawn.get().splitlines():
        print(line.rstrip())


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Shows each step on stderr: beside a spinner on a terminal, and else one to a line."""
    if not sys.stderr.isatty():
        yield lambda step: print(printable(step), file=sys.stderr)
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda step: status.update(Text(printable(step)))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(duration: timedelta) -> str:
    return format_duration(max(0, round(duration.total_seconds() * SECOND_MS)))


def ago(moment: datetime) -> str:
    return f"{span(max(datetime.now(UTC) - moment, timedelta(seconds=1)))} ago"


def until(moment: datetime) -> str:
    return span(moment - datetime.now(UTC))
