"""For commands that take several names, and may destroy what they name."""

import sys
from collections.abc import Callable

from pinfold.cli.display import complain, printable
from pinfold.model.errors import NotFoundError, PinfoldError


def for_each(names: list[str], act: Callable[[str], object], *, missing_ok: bool = False) -> int:
    """A name that fails does not spare those after it. Returns the exit code."""
    exit_code = 0
    for name in dict.fromkeys(names):
        try:
            act(name)
        except PinfoldError as error:
            if not (missing_ok and isinstance(error, NotFoundError)):
                complain(error.message if name in error.message else f"{name}: {error.message}")
                exit_code = 1
    return exit_code


def confirm(question: str) -> None:
    """Raises unless the person at the terminal agrees. A script is not asked."""
    if sys.stdin.isatty():
        print(f"{printable(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise PinfoldError("Not deleted.", code="declined")
