"""Parses the command line, and calls the command that it names."""

import sys
from importlib import import_module
from typing import Annotated

import typer
from typer.core import TyperGroup

from pinfold.cli.outcome import UsageError

# Each module has `register(app)`. Only the one that holds the command asked for is imported.
_MODULES = {
    "commands.execute": ("run", "exec"),
    "commands.terminals": ("shell", "attach"),
    "commands.creation": ("create", "fork"),
    "commands.sandboxes": ("ls", "extend", "stop", "resume", "rm"),
    "commands.copy": ("cp",),
    "commands.processes": ("ps", "logs", "kill"),
    "commands.network": ("net",),
    "commands.ports": ("preview", "port-forward"),
    "commands.drives": ("drive",),
    "commands.snapshots": ("snapshot",),
    "commands.storage": ("df", "gc"),
    "commands.capacity": ("capacity",),
    "commands.images": ("image",),
    "commands.users": ("user",),
    "commands.groups": ("group",),
    "commands.panes": ("pane",),
    "commands.agent": ("agent",),
    "commands.mcp": ("mcp",),
    "commands.tokens": ("token",),
    "commands.contexts": ("login", "logout", "context"),
    "commands.env": ("env",),
    "commands.ui": ("ui",),
    "commands.events": ("events", "audit"),
    "commands.completion": ("completion",),
    "operator.commands": ("setup", "serve", "server", "doctor"),
    "operator.config": ("config",),
    "operator.backups": ("backup", "restore"),
    "operator.uninstall": ("uninstall",),
}


def build(arguments: list[str]) -> TyperGroup:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    first = arguments[0] if arguments else None
    wanted = [module for module, names in _MODULES.items() if first in names] or _MODULES
    for module in () if arguments == ["--version"] else wanted:
        import_module(f"pinfold.cli.{module}").register(app)
    return typer.main.get_group(app)


def invoke(group: TyperGroup, arguments: list[str]) -> object:
    try:
        with group.make_context("pinfold", arguments[:] or ["--help"]) as context:
            return group.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        if type(error).__name__ == "NoArgsIsHelpError":  # Typer does not export the class.
            print(error.format_message(), file=sys.stderr)
            return error.exit_code
        where = getattr(error, "ctx", None)
        hint = f" See `{where.command_path} --help`." if where else ""
        raise UsageError(error.format_message() + hint) from None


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
