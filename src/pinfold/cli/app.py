"""Parses the command line, and calls the command that it names."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated

from pinfold.cli.options.declare import Group, option
from pinfold.cli.parser.grammar import HELP, Command
from pinfold.cli.parser.values import values_of
from pinfold.cli.parser.words import Words, bad_usage, did_you_mean

# Each command is the function or `Group` of that name in a module of `pinfold.cli.commands`.
_COMMANDS = {
    "sandboxes.run": ("run",),
    "sandboxes.execute": ("exec",),
    "sandboxes.terminals": ("shell", "attach"),
    "ssh.commands": ("ssh", "ssh-config", "ssh-proxy"),
    "sandboxes.creation": ("create", "fork"),
    "sandboxes.lifecycle": ("ls", "extend", "pause", "stop", "resume", "rm"),
    "sandboxes.settings": ("show", "update"),
    "sandboxes.copy": ("cp",),
    "sandboxes.processes": ("ps", "logs", "kill"),
    "sandboxes.network": ("net",),
    "sandboxes.ports": ("preview", "port-forward"),
    "sandboxes.services": ("service",),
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


def build(arguments: list[str]) -> Command:
    """Build the tree of commands. If `arguments` start with one, only that one is imported."""
    every = [(module, name) for module, names in _COMMANDS.items() for name in names]
    wanted = [(module, name) for module, name in every if name in arguments[:1]] or every
    commands = []
    for module, name in () if arguments == ["--version"] else wanted:
        members = vars(import_module(f"pinfold.cli.commands.{module}"))
        # A function whose name would hide a builtin ends in an underscore.
        commands.append(_command(name, members.get(f"{name}_") or members[name.replace("-", "_")]))
    commands.sort(key=lambda each: bool(each.subcommands))
    return Command(["pinfold"], _root, subcommands=commands)


def _command(name: str, declared: Group | Callable[..., object]) -> Command:
    path = ["pinfold", name]
    if not isinstance(declared, Group):
        return Command(path, declared, ends_in_program=name in ("run", "exec", "ssh"))
    subcommands = [Command([*path, each.__name__.rstrip("_")], each) for each in declared.commands]
    return Command(path, lambda: None, description=declared.description, subcommands=subcommands)


def invoke(command: Command, arguments: list[str]) -> object:
    """Parse `arguments`, run the command, and return its result. Bad usage is a `UsageError`."""
    words = Words(command, arguments)
    if HELP in words.flags or (command.subcommands and not arguments):
        from pinfold.cli.parser.help import help_text

        was_asked_for = bool(arguments) or len(command.path) == 1
        print(help_text(command), file=sys.stdout if was_asked_for else sys.stderr)
        return 0 if was_asked_for else 2
    # A group's own flag, such as --version, takes the place of a subcommand.
    if words.flags or not command.subcommands:
        return command.call(values_of(words))
    if not words.positionals:
        raise bad_usage(command, "A command is required.")
    name, *rest = words.positionals
    if name not in command.subcommands:
        hint = did_you_mean(name, command.subcommands)
        raise bad_usage(command, f"There is no command {name!r}.{hint}")
    return invoke(command.subcommands[name], rest)


def _root(
    version: Annotated[bool, option("--version", "Print the release of Pinfold.")] = False,
) -> None:
    """Disposable Linux computers for coding agents, on your own hardware.

    Try: pinfold run -- node -v

    Commands go to this machine's server, and start it if they can, unless you `pinfold login` to
    another. Durations look like 90s or 1h30m, and sizes like 512M or 2G.
    """
    from importlib import metadata

    print(f"pinfold {metadata.version('pinfold')}")
