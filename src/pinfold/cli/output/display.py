"""Prints for people and for scripts. Any text shown may come from a sandbox, so it is escaped."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from typing import Protocol, TypeVar

from pinfold.model.units import SECOND_MS, format_duration


class Record(Protocol):
    """Matches any SDK record, whose `raw` is the API's object that it was parsed from."""

    @property
    def raw(self) -> object: ...


R = TypeVar("R", bound=Record)


def printable(text: str) -> str:
    """Return `text` as one line, with control and other unprintable characters escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def notify(message: str) -> None:
    """Print an error or a remark on stderr, as one line that starts with "pinfold:"."""
    with suppress(OSError):  # The terminal may have hung up, with clean-up still to do.
        print(f"pinfold: {printable(message)}", file=sys.stderr, flush=True)


def print_stderr(text: str) -> None:
    """Print `text` on stderr as it is, so it must already be safe for a terminal."""
    print(text, file=sys.stderr, flush=True)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with a dash for None. No row is wrapped, so that ids can be copied."""
    table = [headings, *(["-" if c is None else printable(str(c)) for c in row] for row in rows)]
    widths = [max(map(_columns_taken, column)) for column in zip_longest(*table, fillvalue="")]

    def line(cells: Sequence[str]) -> str:
        spaces = (width - _columns_taken(cell) for cell, width in zip(cells, widths, strict=False))
        return "  ".join(c + " " * n for c, n in zip(cells, spaces, strict=True)).rstrip()

    head, *body = map(line, table)
    if sys.platform != "win32" and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        head = f"\x1b[1m{head}\x1b[0m"
    print("\n".join([head, *body]))


def _columns_taken(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # It is slow to import.

    return cell_len(text)


def print_record(record: Record, line: str, as_json: bool) -> None:
    """Print a line for a person, or with `as_json` the API's object."""
    if as_json:
        print_json(record.raw)
    else:
        print(printable(line))


def print_records(
    records: Iterable[R],
    headings: Sequence[str],
    row: Callable[[R], Sequence[object]],
    as_json: bool,
) -> None:
    """Print a table with a row for each record, or with `as_json` the API's objects."""
    if as_json:
        print_json([each.raw for each in records])
    else:
        print_table(headings, map(row, records))


def print_names(names: Iterable[str]) -> None:
    for name in names:
        print(name)


@contextmanager
def progress(*, quiet: bool = False) -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current step on stderr, beside a spinner on a terminal.

    Anything but a terminal gets a line for each step, or with `quiet` nothing.
    """
    if not sys.stderr.isatty():
        yield lambda step: None if quiet else print_stderr(printable(step))
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("") as status:
        yield lambda step: status.update(Text(printable(step)))


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("x") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def span(duration: timedelta) -> str:
    return format_duration(max(0, round(duration.total_seconds() * SECOND_MS)))


def ago(moment: datetime) -> str:
    return f"{span(max(datetime.now(UTC) - moment, timedelta(seconds=1)))} ago"


def until(moment: datetime) -> str:
    return span(moment - datetime.now(UTC))
