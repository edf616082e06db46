"""These records say what came of running code in a kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pinfold.model.errors import PinfoldError

Status = Literal["ok", "error", "interrupted", "timed_out", "died"]
LossCode = Literal["stopped", "out_of_memory", "died", "unresponsive", "restarted"]
Cell = str | int | float | bool | None


class KernelError(PinfoldError):
    """No kernel could run the code. An exception in the code itself is `Execution.error`.

    `code` is "no_python", "no_ipykernel" or "kernel_failed".
    """

    default_code = "kernel_failed"


@dataclass(frozen=True, kw_only=True)
class Table:
    """A table has the first 1,000 rows and 100 columns of a pandas `DataFrame` or `Series`."""

    columns: tuple[str, ...]
    index: tuple[Cell, ...]
    """The label of each row."""
    rows: tuple[tuple[Cell, ...], ...]
    """The values. A missing one is None, a time is in ISO 8601, and any other object is text."""
    shape: tuple[int, int]
    """How many rows and columns the whole has."""


@dataclass(frozen=True, kw_only=True)
class CodeResult:
    """A result is one thing that the code displayed, in each format that it has."""

    is_main: bool
    """Whether it is the value of the code's last expression."""
    text: str | None
    html: str | None = field(repr=False)
    """The code chose this markup, as it did `svg`. Show neither outside a sandboxed frame."""
    markdown: str | None = field(repr=False)
    svg: str | None = field(repr=False)
    latex: str | None = field(repr=False)
    png: bytes | None = field(repr=False)
    jpeg: bytes | None = field(repr=False)
    json: Any = field(repr=False)
    table: Table | None = field(repr=False)
    data: Mapping[str, Any] = field(repr=False)
    """Every format by its media type, as Jupyter has it."""


@dataclass(frozen=True, kw_only=True)
class CodeError:
    """This describes an exception that the code raised."""

    name: str
    value: str
    traceback: str = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class StateLoss:
    """Says why a kernel's variables and imports are gone. Its files are not affected."""

    code: LossCode
    message: str


@dataclass(frozen=True, kw_only=True)
class Execution:
    """An execution holds all that came of one piece of code."""

    status: Status
    stdout: str
    stderr: str
    results: tuple[CodeResult, ...]
    error: CodeError | None
    state_lost: StateLoss | None
    """This is set if the kernel was lost since the call before, or during this one."""
    execution_count: int | None
    """The code's number in its kernel, from 1. It is None if the code never began."""
    dropped_results: int
    """How many results were left out, for being past the limits. The value keeps its `text`."""

    @property
    def text(self) -> str | None:
        """The value of the code's last expression, as text."""
        return next((each.text for each in self.results if each.is_main), None)


@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    """Describes a running kernel."""

    name: str
    python: str
    """The path of its interpreter."""
    cwd: str
    """The directory that it started in."""
    busy: bool
