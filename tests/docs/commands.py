"""The commands in a shell sample, and whether `pinfold` has them."""

import re
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Parser

from pinfold.cli.app import build

_PARSER = Parser(Language(tree_sitter_bash.language()))
_HOST_WIDE = re.compile(
    r"^(sudo|systemctl|journalctl|mount|apt|apt-get|pip|pipx|uv|scripts/\S+) "
    r"|^(\S*/)?pinfold (uninstall|setup .*--service)"
)
_HOST_PATHS = re.compile(r"(?<![^\s=>])/(etc|usr|var|mnt|srv|opt|run)/|PINFOLD_HOME=")


@cache
def pinfold():
    return build([])


def leaves(command=None, path=()):
    """The words that name each command, such as ("drive", "ls")."""
    command = command or pinfold()
    if not command.subcommands:
        return [path]
    below = command.subcommands.items()
    return [leaf for name, each in below for leaf in leaves(each, (*path, name))]


def simple_commands(script):
    """The words of each, also behind `|`, `&&` and `$(...)`."""

    def walk(node):
        if node.type == "command":
            parts = [node.child_by_field_name("name"), *node.children_by_field_name("argument")]
            yield [part.text.decode() for part in parts]
        for child in node.children:
            yield from walk(child)

    return list(walk(_PARSER.parse(script.encode()).root_node))


def pinfold_arguments(words):
    """What follows each `pinfold` that is run, whether directly or by `sudo`, `ssh` or the like."""
    starts = [n + 1 for n, word in enumerate(words) if re.fullmatch(r"(\S*bin/)?pinfold", word)]
    # Elsewhere the word is a name, as in `systemctl restart pinfold`.
    launched = words[0] in ("sudo", "ssh", "env")
    return [words[n:] for n in starts if n == 1 or words[n - 2] == "--" or (launched and words[n:])]


def mistakes(arguments):
    """The subcommands and flags that do not exist. Upper case and `...` stand for any."""
    command, rest = pinfold(), list(arguments)
    while command.subcommands and rest and not rest[0].startswith("-"):
        if (name := rest.pop(0)).isupper() or name == "...":
            return []
        if not (command := command.subcommands.get(name)):
            return [name]
    own = " ".join(rest[: rest.index("--")] if "--" in rest else rest)
    flags = re.findall(r"(?<![^\s\[])--[\w-]+", own)
    flags += [
        f"-{letter}" for run in re.findall(r"(?<![^\s\[])-([a-zA-Z]+)", own) for letter in run
    ]
    return [flag for flag in flags if flag not in command.flags]


def host_wide(script):
    """What would change this machine outside the test's own directories, as far as text shows."""
    lines = [" ".join(words) + " " for words in simple_commands(script)]
    # After `--` a path is the sandbox's.
    outside = re.sub(r" -- .*|#.*", "", script)
    return [line for line in lines if _HOST_WIDE.search(line)] + [
        found[0] for found in _HOST_PATHS.finditer(outside)
    ]
