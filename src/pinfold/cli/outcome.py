"""Turns the way a command ended into an exit code and at most one line on stderr."""

import os
import sys
from collections.abc import Callable

from pinfold.cli.display import complain
from pinfold.model.errors import PinfoldError

BROKEN_PIPE = 141
OWN_FAILURE = 125
"""For commands that pass on another program's exit code, as `env` and `timeout` do."""
_SHELL_CODES = {"executable_not_found": 127, "executable_not_runnable": 126}


class UsageError(PinfoldError):
    """The command line could not be parsed."""


def exit_code_of(command: Callable[[], object], *, wraps_program: bool) -> int:
    try:
        code = command()
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except BrokenPipeError:
        # Or Python would report the same failure when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except PinfoldError as error:
        complain(error.message)
        if wraps_program:
            return _SHELL_CODES.get(error.code, OWN_FAILURE)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if os.environ.get("PINFOLD_DEBUG"):
            raise
        complain(f"Unexpected {type(error).__name__}: {error} (PINFOLD_DEBUG=1 shows where)")
    return OWN_FAILURE if wraps_program else 1
