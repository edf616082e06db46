"""The `pinfold` command. Scripts start it often, so each module imports only what it must."""

import gc
import sys
from collections.abc import Callable
from functools import partial

_WRAPPERS = ("run", "exec", "shell", "attach")


def main() -> None:
    arguments = sys.argv[1:]
    # Importing makes many objects and no garbage: collecting then, and at exit, is wasted time.
    gc.disable()
    try:
        from pinfold.cli.outcome import exit_code_of
        from pinfold.cli.stdio import open_standard_streams

        open_standard_streams()
        command = _load(arguments)
        gc.freeze()
        gc.enable()
        sys.exit(exit_code_of(command, wraps_program="".join(arguments[:1]) in _WRAPPERS))
    except KeyboardInterrupt:
        sys.exit(130)


def _load(arguments: list[str]) -> Callable[[], object]:
    from pinfold.cli.shortcut import parse_exec

    if arguments[:1] == ["exec"] and (parsed := parse_exec(arguments[1:])):
        from pinfold.cli.plain_exec import plain_exec

        return partial(plain_exec, **parsed)
    if arguments == ["__complete"]:
        from pinfold.cli.completion.offers import answer

        return answer
    from pinfold.cli.app import build, invoke

    return partial(invoke, build(arguments), arguments)
