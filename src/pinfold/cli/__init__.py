"""The `pinfold` command. Scripts start it often, so each module imports only what it must."""

import gc
import sys


def main() -> None:
    # Importing makes many objects and no garbage: collecting then, and at exit, is wasted time.
    gc.disable()
    try:
        from pinfold.cli.app import invoke, prepare

        group = prepare(sys.argv[1:])
        gc.freeze()
        gc.enable()
        sys.exit(invoke(group, sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
