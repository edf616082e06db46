"""What a command line means, and what a mistake in one is told."""

import shlex
from typing import Annotated, Literal

import pytest

from pinfold.cli.app import build, invoke
from pinfold.cli.options.declare import argument, option
from pinfold.cli.output.outcome import UsageError
from pinfold.cli.parser.grammar import Command
from pinfold.cli.parser.help import help_text


def sample(
    name: Annotated[str, argument("NAME", "A name.")],
    rest: Annotated[list[str] | None, argument("WORD", "More words.")] = None,
    env: Annotated[list[str] | None, option("--env -e KEY...", "A variable.")] = None,
    tty: Annotated[bool, option("--tty -t", "A switch.")] = False,
    color: Annotated[bool | None, option("--color", "Either.", opposite="--no-color")] = None,
    port: Annotated[int, option("--port PORT", "A port.", min=1, max=9)] = 5,
    share: Annotated[float | None, option("--share N", "A part.", hidden=True)] = None,
    kind: Annotated[Literal["a", "b"] | None, option("--kind", "A choice.")] = None,
    wait: Annotated[str | None, option("--wait DURATION", "A time.")] = None,
):
    """Do a thing. Do it well."""
    return {key: value for key, value in locals().items() if value is not None}


def parse(line, **options):
    return invoke(Command(["pinfold", "do"], sample, **options), shlex.split(line))


PLAIN = {"name": "x", "tty": False, "port": 5}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x", {}),
        ("-e A x --env B --env=C=d -eD", {"env": ["A", "B", "C=d", "D"]}),
        ("-te A x", {"tty": True, "env": ["A"]}),
        ("-tet x", {"tty": True, "env": ["t"]}),
        ("x -e -- --env= -e -t", {"env": ["--", "", "-t"]}),
        ("x - y -t", {"rest": ["-", "y"], "tty": True}),
        ("x -- -t -- --help", {"rest": ["-t", "--", "--help"]}),
        ("x --color --no-color", {"color": False}),
        ("x --no-color --color", {"color": True}),
        ("x --port 1 --port 9.0 --share .5", {"port": 9, "share": 0.5}),
        ("x --kind b --wait 5s", {"kind": "b", "wait": "5s"}),
    ],
)
def test_what_a_line_means(line, expected):
    assert parse(line) == PLAIN | expected


def test_a_program_gets_every_word_from_its_name_on():
    expected = PLAIN | {"env": ["A"], "rest": ["ls", "-t", "--", "-h"]}
    assert parse("x -e A ls -t -- -h", ends_in_program=True) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-t", "NAME is required."),
        ("x --por=secret", "There is no option --por. Did you mean --port?"),
        ("x -tzsecret", "There is no option -z."),
        ("x --tty=yes", "The option --tty takes no value."),
        ("x -te", "The option --env needs a value."),
        ("x --port 1.5", "--port: '1.5' is not a whole number."),
        ("x --port 0", "--port: It must be at least 1."),
        ("x --port 10", "--port: It must be at most 9."),
        ("x --share half", "--share: 'half' is not a number."),
        ("x --kind c", "--kind: 'c' is not one of a, b."),
    ],
)
def test_a_mistake_is_named(line, cause):
    with pytest.raises(UsageError) as raised:
        parse(line)
    assert raised.value.message == f"{cause} See `pinfold do --help`."


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rn", "There is no command 'rn'. Did you mean run? See `pinfold --help`."),
        ("drive --", "A command is required. See `pinfold drive --help`."),
        ("drive ls a b", "too many arguments: a b. See `pinfold drive ls --help`."),
        ("run --memory much true", "--memory: 'much' is not a size."),
    ],
)
def test_a_mistake_in_a_real_command_is_named(line, message):
    with pytest.raises(UsageError, match=message.replace("?", r"\?")):
        invoke(build(line.split()), line.split())


def test_a_group_alone_shows_its_help_as_a_mistake(capsys):
    assert invoke(build(["drive"]), ["drive"]) == 2
    assert capsys.readouterr().err.startswith("Usage: pinfold drive [OPTIONS] COMMAND")


def test_help_shows_all_that_is_not_hidden(monkeypatch):
    monkeypatch.setenv("COLUMNS", "52")
    assert help_text(Command(["pinfold", "do"], sample)).splitlines() == [
        "Usage: pinfold do [OPTIONS] NAME [WORD]...",
        "",
        "  Do a thing. Do it well.",
        "",
        "Arguments:",
        "  NAME  A name. [required]",
        "  WORD  More words.",
        "",
        "Options:",
        "  -e, --env KEY         A variable. You can repeat",
        "                        it.",
        "  -t, --tty             A switch.",
        "  --color / --no-color  Either.",
        "  --port PORT           A port. [default: 5; 1 to",
        "                        9]",
        "  --kind <a|b>          A choice.",
        "  --wait DURATION       A time.",
        "  -h, --help            Show this message and",
        "                        exit.",
    ]
