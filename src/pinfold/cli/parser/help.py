"""Words a command's help, for `--help`, Tab completion and the manual's reference."""

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from pinfold.cli.parser.grammar import HELP, REQUIRED, Command, Parameter

_WIDTHS = range(50, 99)
_WIDEST_TERM = 30
"""A longer flag has its description on the next line."""


def help_text(command: Command) -> str:
    """Lay out all of a command's help, for the width of the terminal."""
    width = min(max(shutil.get_terminal_size().columns - 2, _WIDTHS[0]), _WIDTHS[-1])
    shown = [each for each in (*command.parameters, HELP) if not each.declared.hidden]
    sections = {
        "Arguments": [entry(each) for each in command.arguments],
        "Options": [entry(each) for each in shown if each.spellings],
        "Commands": [(name, summary(each)) for name, each in command.subcommands.items()],
    }
    parts = [f"Usage: {usage(command)}"]
    parts += [_wrap(paragraph, width, 2) for paragraph in command.description.split("\n\n")]
    parts += [
        "\n".join([f"{title}:", *_columns(rows, width)]) for title, rows in sections.items() if rows
    ]
    return "\n\n".join(parts)


def usage(command: Command) -> str:
    words = [*command.path, "[OPTIONS]"]
    for each in command.arguments:
        name = each.label if each.default is REQUIRED else f"[{each.label}]"
        words.append(name + "..." * each.is_list)
    return " ".join([*words, "COMMAND [ARGS]..."] if command.subcommands else words)


def summary(command: Command) -> str:
    """Return the first sentence of a command's description."""
    return re.split(r"(?<=\.) ", " ".join(command.description.split()))[0]


def entry(parameter: Parameter) -> tuple[str, str]:
    """Return how a flag or an argument is written, and what it means."""
    declared, notes = parameter.declared, []
    spellings = ", ".join(sorted(declared.spellings, key=lambda each: each.startswith("--")))
    opposite = f"/ {declared.opposite}" if declared.opposite else ""
    choices = f"<{'|'.join(parameter.choices)}>" if parameter.choices else ""
    if parameter.default is not REQUIRED and parameter.default not in (None, False):
        notes.append(f"default: {parameter.default}")
    if declared.min is not None:
        least, most = declared.min, declared.max
        notes.append(f"at least {least}" if most is None else f"{least} to {most}")
    if parameter.default is REQUIRED:
        notes.append("required")
    written = " ".join(filter(None, [spellings, opposite, declared.value_name, choices]))
    return written, declared.description + (f" [{'; '.join(notes)}]" if notes else "")


def _columns(rows: Sequence[tuple[str, str]], width: int) -> Iterator[str]:
    indent = min(max(len(term) for term, _ in rows), _WIDEST_TERM) + 4
    for term, meaning in rows:
        text = _wrap(meaning, width, indent)
        fits = len(term) <= _WIDEST_TERM
        yield f"  {term}".ljust(indent) + text[indent:] if fits else f"  {term}\n{text}"


def _wrap(text: str, width: int, indent: int) -> str:
    lines = textwrap.wrap(" ".join(text.split()), width - indent, break_on_hyphens=False)
    return "\n".join(" " * indent + line for line in lines)
