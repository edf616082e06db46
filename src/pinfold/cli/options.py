"""Arguments and options that several commands share."""

from collections.abc import Callable
from typing import Annotated

import typer

from pinfold.cli.completion import known
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import parse_duration, parse_size


def _validated_by(parse: Callable[[str], int]) -> Callable[[str], str]:
    def validate(text: str) -> str:
        try:
            parse(text)
        except InvalidRequestError as error:
            raise typer.BadParameter(error.message) from None
        return text

    return validate


duration = _validated_by(parse_duration)
size = _validated_by(parse_size)

Name = Annotated[
    str, typer.Argument(metavar="NAME", help="The sandbox.", autocompletion=known.sandboxes)
]
Names = Annotated[
    list[str], typer.Argument(metavar="NAME", help="The sandboxes.", autocompletion=known.sandboxes)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Sudo = Annotated[bool, typer.Option("--sudo", help="Act as root.")]
AsUser = Annotated[
    str | None, typer.Option("--user", "-u", metavar="USER", help="Act as this user.")
]
Prefix = Annotated[
    str | None, typer.Option("--prefix", metavar="TEXT", help="Only names that start so.")
]
Quiet = Annotated[bool, typer.Option("--quiet", "-q", help="Print only the names.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Ignore missing ones.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

Image = Annotated[
    str | None,
    typer.Option(
        "--image", metavar="NAME", help="One from `pinfold image ls`.", autocompletion=known.images
    ),
]
Runtime = Annotated[
    str | None,
    typer.Option("--runtime", metavar="NAME", help="Or else node24, node22 or python3.13."),
]
Vcpus = Annotated[int | None, typer.Option("--vcpus", metavar="N", help="Limit on CPUs.")]
Memory = Annotated[
    str | None,
    typer.Option("--memory", metavar="SIZE", parser=size, help="Limit on memory, such as 2G."),
]
Processes = Annotated[
    int | None, typer.Option("--processes", metavar="N", help="Limit on processes and threads.")
]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="A tag. Repeatable.")
]
Env = Annotated[
    list[str] | None,
    typer.Option(
        "--env", "-e", metavar="KEY[=VALUE]", help="Set a variable, or copy yours. Repeatable."
    ),
]
EnvFiles = Annotated[
    list[str] | None,
    typer.Option("--env-file", metavar="FILE", help="Read variables from a .env file. Repeatable."),
]


def parse_tags(tags: list[str] | None) -> dict[str, str] | None:
    parsed = {}
    for tag in tags or ():
        key, equals, value = tag.partition("=")
        if not (key and equals):
            raise InvalidRequestError(f"--tag {tag!r} must look like KEY=VALUE.")
        parsed[key] = value
    return parsed or None
