"""The parser that spares `exec` the import of Typer must never disagree with Typer."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from pinfold.cli.app import build
from pinfold.cli.shortcut import parse_exec

EXEC = build(["exec"]).commands["exec"]
switches = st.sampled_from(["--sudo", "-n", "--no-stdin", "-t", "-w", "other"]).map(lambda w: [w])
valued = st.tuples(
    st.sampled_from(["-e", "--env", "-w", "--cwd", "-u", "--user", "--timeout"]),
    st.sampled_from(["A=b", "5s", "", "-n", "--"]),
)
options = st.lists(switches | valued, max_size=3).map(lambda found: [*chain(*found)])


def by_typer(arguments):
    return EXEC.make_context("exec", [*arguments]).params


@given(options, options, st.lists(st.sampled_from(["ls", "-n", "--"]), max_size=3))
def test_what_it_understands_means_the_same_to_typer(before, after, argv):
    arguments = [*before, "box", *after, "--", *argv]
    if parsed := parse_exec(arguments):
        assert by_typer(arguments) == by_typer(["box", "ls"]) | parsed


def test_it_understands_options_on_both_sides_of_the_name():
    parsed = parse_exec(["-e", "A=b", "box", "--sudo", "-e", "C", "--", "ls", "-n"])
    assert parsed == {"name": "box", "env": ["A=b", "C"], "sudo": True, "argv": ["ls", "-n"]}
