"""Turns the way a command ended into an exit code, and a line on stderr for each failure."""

import os
import sys
import warnings
from collections.abc import Callable

from pinfold.cli.output.display import notify, printable
from pinfold.model.errors import NotFoundError, PinfoldError

BROKEN_PIPE = 141
OWN_FAILURE = 125
"""The exit code for Pinfold's own failure in commands like `exec`, which pass on a program's."""
_SHELL_CODES = {"executable_not_found": 127, "executable_not_runnable": 126}


class UsageError(PinfoldError):
    """The command line could not be parsed."""


def exit_code_of(command: Callable[[], object], *, wraps_program: bool) -> int:
    """Run a command, print any error that it raises, and return the code to exit with.

    With `wraps_program`, Pinfold's own failures get codes that stand apart from the program's.
    """
    warnings.formatwarning = _format_warning
    try:
        code = command()
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except BrokenPipeError:
        # Discard what is buffered, or Python would report the same failure when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except PinfoldError as error:
        notify(error.message)
        if wraps_program:
            return _SHELL_CODES.get(error.code, OWN_FAILURE)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        notify(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if os.environ.get("PINFOLD_DEBUG"):
            raise
        notify(f"Unexpected {type(error).__name__}: {error} (PINFOLD_DEBUG=1 shows where)")
    return OWN_FAILURE if wraps_program else 1


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    """Give a warning the form of any other notice, without the line of code that raised it."""
    return f"pinfold: {printable(str(message))}\n"


def for_each(names: list[str], act: Callable[[str], object], *, missing_ok: bool = False) -> int:
    """Act on each name, and return the exit code. A failure is printed, and the rest go on."""
    exit_code = 0
    for name in dict.fromkeys(names):
        try:
            act(name)
        except PinfoldError as error:
            if not (missing_ok and isinstance(error, NotFoundError)):
                notify(error.message if name in error.message else f"{name}: {error.message}")
                exit_code = 1
    return exit_code
