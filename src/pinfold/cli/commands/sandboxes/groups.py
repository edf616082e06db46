"""The `group` commands let a sandbox's users share a directory."""

from typing import Annotated

from pinfold.cli.commands.sandboxes.shared import open_sandbox
from pinfold.cli.options.common import AsJson, Name
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import print_record, print_records
from pinfold.cli.output.outcome import for_each
from pinfold.sdk.accounts.groups import GroupInfo

GroupName = Annotated[str, argument("GROUP", "The name of the group, such as team.")]
Members = Annotated[list[str], argument("USER", "The names of the users.")]


def add(
    name: Name,
    group: GroupName,
    path: Annotated[
        str | None, option("--path DIR", "Share this directory, in place of /shared/GROUP.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a group, and print the directory that its members share."""
    made = open_sandbox(name).groups.create(group, path=path)
    print_record(made, made.path, as_json)


def ls(name: Name, as_json: AsJson = False) -> None:
    """List a sandbox's groups, with their members."""
    found = open_sandbox(name).groups.list()
    print_records(found, ("GROUP", "DIRECTORY", "MEMBERS", "READ-ONLY"), _row, as_json)


def _row(group: GroupInfo) -> tuple[str, ...]:
    return group.name, group.path, ",".join(group.members) or "-", ",".join(group.readers) or "-"


def join(
    name: Name,
    group: GroupName,
    users: Members,
    read_only: Annotated[
        bool, option("--read-only", "Let them read the group's directory, but not change it.")
    ] = False,
) -> int:
    """Make users members of a group, from their next command."""
    groups = open_sandbox(name).groups
    return for_each(users, lambda user: groups.add_member(group, user, read_only=read_only))


def leave(name: Name, group: GroupName, users: Members) -> int:
    """Take users out of a group, from their next command."""
    groups = open_sandbox(name).groups
    return for_each(users, lambda user: groups.remove_member(group, user))


def rm(name: Name, groups: Annotated[list[str], argument("GROUP", "The groups to remove.")]) -> int:
    """Remove groups. Their directories stay."""
    return for_each(groups, open_sandbox(name).groups.remove)


group = Group("Let a sandbox's users share a directory.", add, ls, join, leave, rm)
