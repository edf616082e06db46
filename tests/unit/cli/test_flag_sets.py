"""A sandbox's flags are declared once, and reach the SDK under its own names."""

from typing import Annotated, NamedTuple

from pinfold.cli.app import build
from pinfold.cli.options.declare import option, without
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.parser.grammar import Command
from pinfold.sdk.sandbox.options import SandboxOptions

Number = Annotated[int, option("--number N", "A number.")]


class First(NamedTuple):
    shared: Number = 0
    first: Number = 0


class Second(NamedTuple):
    left_out: Number = 9
    shared: Number = 0


def test_a_flag_that_two_sets_have_goes_to_the_later_one():
    def command(own: Number, one: First, two: Annotated[Second, without("left_out")]):
        return own, one, two

    expanded = Command(["pinfold"], command)
    assert [each.name for each in expanded.parameters] == ["own", "shared", "first"]
    assert expanded.call({"own": 1, "shared": 2, "first": 3}) == (
        1,
        First(first=3),
        Second(shared=2),
    )


def test_every_flag_becomes_an_option_of_the_sdk_or_is_used_up():
    plain = SandboxFlags(*["x"] * len(SandboxFlags._fields))._replace(
        **dict.fromkeys(("mounts", "tarball", "allow", "deny", "policy_file", "secrets", "tags")),
        mode="deny-all",
        keep_last_snapshots="all",
        env=["A=b"],
        env_files=None,
    )
    assert plain.options().keys() <= SandboxOptions.__annotations__.keys()


def test_only_the_flags_that_were_given_are_passed_on():
    assert SandboxFlags().options() == {}
    given = SandboxFlags(private_previews=False, keep_last_snapshots="0", wait="5m")
    assert given.options() == {"private_previews": False, "keep_last_snapshots": 0}


def test_every_command_and_parameter_has_help_that_ends_a_sentence():
    def check(command):
        assert command.description, command.path
        for each in command.parameters:
            assert each.declared.description.endswith("."), (command.path, each.name)
        for each in command.subcommands.values():
            check(each)

    check(build([]))
