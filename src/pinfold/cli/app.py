"""Finds the command that was asked for, and turns its failures into one line and an exit code."""

import os
import sys
from importlib import import_module
from typing import Annotated

import typer
from typer.core import TyperGroup

from pinfold.cli.display import complain
from pinfold.cli.stdio import open_standard_streams
from pinfold.model.errors import PinfoldError

# Each module has `register(app)`. Only the one that holds the command asked for is imported.
_MODULES = {
    "commands.execute": ("run", "exec"),
    "commands.sandboxes": ("create", "ls", "extend", "stop", "rm"),
    "commands.copy": ("cp",),
    "commands.processes": ("ps", "logs", "kill"),
    "commands.images": ("image",),
    "commands.env": ("env",),
    "operator.commands": ("setup", "serve", "server", "doctor"),
}

_OWN_FAILURE = 125
"""For commands that pass on another program's exit code, as `env` and `timeout` do."""
_SHELL_CODES = {"executable_not_found": 127, "executable_not_runnable": 126}
_BROKEN_PIPE = 141


def prepare(arguments: list[str]) -> TyperGroup:
    open_standard_streams()
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    first = arguments[0] if arguments else None
    for module in [module for module, names in _MODULES.items() if first in names] or _MODULES:
        import_module(f"pinfold.cli.{module}").register(app)
    return typer.main.get_group(app)


def invoke(group: TyperGroup, arguments: list[str]) -> int:
    wraps_program = arguments[:1] in (["run"], ["exec"])
    try:
        with group.make_context("pinfold", arguments[:] or ["--help"]) as context:
            code = group.invoke(context)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except BrokenPipeError:
        # Or Python would report the same failure when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except typer.Exit as done:
        return done.exit_code
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        _explain_usage(error)
        return _OWN_FAILURE if wraps_program else error.exit_code
    except PinfoldError as error:
        complain(error.message)
        return _SHELL_CODES.get(error.code, _OWN_FAILURE) if wraps_program else 1
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except Exception as error:
        if os.environ.get("PINFOLD_DEBUG"):
            raise
        complain(f"Unexpected {type(error).__name__}: {error} (PINFOLD_DEBUG=1 shows where)")
    return _OWN_FAILURE if wraps_program else 1


def _explain_usage(error: typer.TyperException) -> None:
    context = getattr(error, "ctx", None)
    if type(error).__name__ == "NoArgsIsHelpError":
        print(error.format_message(), file=sys.stderr)
    else:
        hint = f" See `{context.command_path} --help`." if context else ""
        complain(error.format_message() + hint)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"pinfold {version('pinfold')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Disposable Linux computers for coding agents, on your own hardware.

    Try: pinfold run -- node -v
    """
