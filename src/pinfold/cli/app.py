"""Parses the command line, and calls the command that it names."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from pinfold.cli.options.declare import Group, expand_flag_sets, option
from pinfold.cli.output.outcome import UsageError

# Each command is the function or `Group` of that name in a module of `pinfold.cli.commands`.
_COMMANDS = {
    "sandboxes.execute": ("run", "exec"),
    "sandboxes.terminals": ("shell", "attach"),
    "sandboxes.creation": ("create", "fork"),
    "sandboxes.lifecycle": ("ls", "extend", "stop", "resume", "rm"),
    "sandboxes.copy": ("cp",),
    "sandboxes.processes": ("ps", "logs", "kill"),
    "sandboxes.network": ("net",),
    "sandboxes.ports": ("preview", "port-forward"),
    "sandboxes.users": ("user",),
    "sandboxes.groups": ("group",),
    "storage.drives": ("drive",),
    "storage.snapshots": ("snapshot",),
    "storage.images": ("image",),
    "storage.usage": ("df", "gc"),
    "panes.starting": ("pane",),
    "agent.runs": ("agent",),
    "mcp": ("mcp",),
    "access.tokens": ("token",),
    "access.contexts": ("login", "logout", "context"),
    "access.env": ("env",),
    "access.ui": ("ui",),
    "monitoring": ("capacity", "events", "audit"),
    "completion": ("completion",),
    "server.lifecycle": ("setup", "serve", "server", "doctor"),
    "server.config": ("config",),
    "server.backups": ("backup", "restore"),
    "server.uninstall": ("uninstall",),
}


def build(arguments: list[str]) -> TyperGroup:
    """Build the parser. If `arguments` start with a command, only that one is imported."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    every = [(module, name) for module, names in _COMMANDS.items() for name in names]
    wanted = [(module, name) for module, name in every if name in arguments[:1]] or every
    for module, name in () if arguments == ["--version"] else wanted:
        members = vars(import_module(f"pinfold.cli.commands.{module}"))
        # A function whose name would hide a builtin ends in an underscore.
        _add(app, name, members.get(f"{name}_") or members[name.replace("-", "_")])
    return typer.main.get_group(app)


def _add(app: typer.Typer, name: str, command: Group | Callable[..., object]) -> None:
    if isinstance(command, Group):
        group = typer.Typer(help=command.description, no_args_is_help=True)
        app.add_typer(group, name=name)
        for each in command.commands:
            group.command(each.__name__.rstrip("_"))(expand_flag_sets(each))
    else:
        kind = _EndsInProgram if name in ("run", "exec") else None
        app.command(name, cls=kind)(expand_flag_sets(command))


class _EndsInProgram(TyperCommand):
    """Parses a command that ends in a program, which gets every later word even without a `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        takes_value = {spelling for flag in flags if not flag.is_flag for spelling in flag.opts}
        positionals_left = len(self.params) - len(flags)
        index = 0
        while index < len(args) and args[index] != "--":
            if not args[index].startswith("-") and not (positionals_left := positionals_left - 1):
                return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
            index += 2 if re.sub("^-[ditn]+(?=.)", "-", args[index]) in takes_value else 1
        return super().parse_args(ctx, args)


def invoke(group: TyperGroup, arguments: list[str]) -> object:
    """Parse `arguments`, run the command, and return its result. Bad usage is a `UsageError`."""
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
        bool, option("--version", "Print the release of Pinfold.", callback=_print_version)
    ] = False,
) -> None:
    """Disposable Linux computers for coding agents, on your own hardware.

    Try: pinfold run -- node -v

    Commands go to this machine's server, and start it if they can, unless you `pinfold login` to
    another. Durations look like 90s or 1h30m, and sizes like 512M or 2G.
    """
