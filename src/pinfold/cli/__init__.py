"""This package is the `pinfold` command. Scripts start it often, so its modules import little."""

import gc
import sys
from collections.abc import Callable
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
        sys.exit(exit_code_of(command, wraps_program="".join(arguments[:1]) in _WRAPPERS))
    except KeyboardInterrupt:
        sys.exit(130)


def _load(arguments: list[str]) -> Callable[[], object]:
    """Import what the command line needs, and return a function that runs it."""
    if arguments[:1] == ["exec"]:
        from pinfold.cli.shortcut import parse_exec, plain_exec

        if parsed := parse_exec(arguments[1:]):
            return partial(plain_exec, **parsed)
    if arguments == ["__complete"]:
        from pinfold.cli.completion.offers import answer

        return answer
    from pinfold.cli.app import build, invoke

    return partial(invoke, build(arguments), arguments)
