"""This package is the `pinfold` command. Scripts start it often, so its modules import little."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

_WRAPPERS = ("run", "exec", "shell", "attach")
"""The commands that exit with another program's code."""


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    arguments = sys.argv[1:]
    # Importing makes many objects and no garbage: collecting then, and at exit, is wasted time.
    gc.disable()
    try:
        from pinfold.cli.output.outcome import exit_code_of
        from pinfold.cli.output.stdio import open_standard_streams

        open_standard_streams()
        command = _load(arguments)
        gc.freeze()
        gc.enable()
        wraps_program = "".join(arguments[:1]) in _WRAPPERS
        code = exit_code_of(command, wraps_program=wraps_program)
        (_exit_at_once if wraps_program else sys.exit)(code)
    except KeyboardInterrupt:
        sys.exit(130)


def _exit_at_once(code: int) -> None:
    """Exit without taking the interpreter apart, which is a twentieth of `pinfold exec`'s time."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def _load(arguments: list[str]) -> Callable[[], object]:
    """Import what the command line needs, and return a function that runs it."""
    if arguments == ["__complete"]:
        from pinfold.cli.completion.offers import answer

        return answer
    from pinfold.cli.app import build, invoke

    return partial(invoke, build(arguments), arguments)
