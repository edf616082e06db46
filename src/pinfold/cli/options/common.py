"""Declares the arguments and flags that commands of several subjects share."""

from typing import Annotated

from pinfold.cli.options import known
from pinfold.cli.options.declare import argument, option
from pinfold.model.errors import InvalidRequestError

Name = Annotated[str, argument("NAME", "The name of the sandbox.", known.sandboxes)]
AsJson = Annotated[bool, option("--json", "Print JSON, for scripts.")]
AsJsonLines = Annotated[bool, option("--json", "Print each entry as a line of JSON, for scripts.")]
Follow = Annotated[bool, option("--follow -f", "Keep printing new entries as they come.")]
Prefix = Annotated[str | None, option("--prefix TEXT", "List only the names that start with this.")]
Quiet = Annotated[bool, option("--quiet -q", "Print only the names, one to a line.")]
Yes = Annotated[bool, option("--yes -y", "Go ahead without asking.")]
Sudo = Annotated[bool, option("--sudo", "Act as root in the sandbox.")]
AsUser = Annotated[str | None, option("--user -u USER", "Act as this user of the sandbox.")]
Cwd = Annotated[str | None, option("--cwd -w DIR", "Run in this directory of the sandbox.")]
Env = Annotated[
    list[str] | None,
    option(
        "--env -e KEY[=VALUE]...",
        "Set a variable. KEY alone copies yours, which keeps its value out of `ps`.",
    ),
]
EnvFiles = Annotated[
    list[str] | None,
    option("--env-file FILE...", "Read variables from a .env file. Later files and --env win."),
]
Wait = Annotated[
    str | None,
    option("--wait DURATION", "Wait up to this long for a drive that another sandbox holds."),
]
Exclude = Annotated[
    list[str] | None,
    option("--exclude PATTERN...", "Do not upload what matches this, written as in .gitignore."),
]
Include = Annotated[
    list[str] | None,
    option("--include PATTERN...", "Upload this path or pattern, even if held back or ignored."),
]


def parse_tags(tags: list[str] | None) -> dict[str, str] | None:
    parsed = {}
    for tag in tags or ():
        key, equals, value = tag.partition("=")
        if not (key and equals):
            raise InvalidRequestError(f"--tag {tag!r} must look like KEY=VALUE.")
        parsed[key] = value
    return parsed or None
