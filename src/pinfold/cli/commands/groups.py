"""`group`."""

from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.batch import for_each
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json, print_table, printable
from pinfold.cli.endings import mention_ending
from pinfold.sdk.accounts.groups import GroupInfo, Groups
from pinfold.sdk.sandbox.sync import Sandbox

Group = Annotated[str, typer.Argument(metavar="GROUP", help="Its name, such as team.")]
Members = Annotated[list[str], typer.Argument(metavar="USER", help="The users.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Let a sandbox's users share a directory.", no_args_is_help=True)
    for command in (add, ls, join, leave, rm):
        group.command()(command)
    app.add_typer(group, name="group")


def add(
    name: options.Name,
    group: Group,
    path: Annotated[
        str | None,
        typer.Option("--path", metavar="DIR", help="Its directory, if not /shared/GROUP."),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Add a group, and print the directory that its members share."""
    made = _groups(name).create(group, path=path)
    if as_json:
        print_json(made.raw)
    else:
        print(printable(made.path))


def ls(name: options.Name, as_json: options.AsJson = False) -> None:
    """List a sandbox's groups, with their members."""
    found = _groups(name).list()
    if as_json:
        print_json([each.raw for each in found])
    else:
        print_table(("GROUP", "DIRECTORY", "MEMBERS", "READ-ONLY"), map(_row, found))


def join(
    name: options.Name,
    group: Group,
    users: Members,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="They can read its directory, but not change it.")
    ] = False,
) -> int:
    """Make users members of a group, from their next command."""
    groups = _groups(name)
    return for_each(users, lambda user: groups.add_member(group, user, read_only=read_only))


def leave(name: options.Name, group: Group, users: Members) -> int:
    """Take users out of a group, from their next command."""
    groups = _groups(name)
    return for_each(users, lambda user: groups.remove_member(group, user))


def rm(
    name: options.Name,
    groups: Annotated[list[str], typer.Argument(metavar="GROUP", help="The groups.")],
) -> int:
    """Remove groups. Their directories stay."""
    return for_each(groups, _groups(name).remove)


def _groups(name: str) -> Groups:
    return mention_ending(Sandbox.get(name, client=connect())).groups


def _row(group: GroupInfo) -> tuple[str, ...]:
    return group.name, group.path, ",".join(group.members) or "-", ",".join(group.readers) or "-"
