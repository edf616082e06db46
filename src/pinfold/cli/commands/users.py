"""`user`."""

from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.batch import confirm, for_each
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json, print_table, printable
from pinfold.cli.endings import mention_ending
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import format_size
from pinfold.sdk.accounts.users import UserInfo, Users
from pinfold.sdk.sandbox.sync import Sandbox

User = Annotated[str, typer.Argument(metavar="USER", help="Its name, such as coder.")]
Vcpus = Annotated[
    float | None, typer.Option("--vcpus", metavar="N", help="Limit on CPUs, such as 0.5.")
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Give a sandbox more Linux users.", no_args_is_help=True)
    for command in (add, ls, update, rm):
        group.command()(command)
    app.add_typer(group, name="user")


def add(
    name: options.Name,
    user: User,
    memory: options.Memory = None,
    vcpus: Vcpus = None,
    processes: options.Processes = None,
    home: Annotated[
        str | None, typer.Option("--home", metavar="DIR", help="Its home, if not /home/USER.")
    ] = None,
    uid: Annotated[
        int | None, typer.Option("--uid", metavar="N", help="Its uid, if not one from its name.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Add a user with a private home and no sudo, and print the home.

    Then: pinfold exec NAME --user USER -- id
    """
    made = _users(name).create(
        user, memory=memory, vcpus=vcpus, processes=processes, home=home, uid=uid
    )
    if as_json:
        print_json(made.raw)
    else:
        print(printable(made.home))


def ls(name: options.Name, as_json: options.AsJson = False) -> None:
    """List a sandbox's users, with their limits."""
    found = _users(name).list()
    if as_json:
        print_json([each.raw for each in found])
    else:
        print_table(("USER", "UID", "HOME", "MEMORY", "VCPUS", "PROCESSES", ""), map(_row, found))


def update(
    name: options.Name,
    user: User,
    memory: options.Memory = None,
    vcpus: Vcpus = None,
    processes: options.Processes = None,
) -> None:
    """Change a user's limits, also for what it is running. 0 lifts one."""
    if (memory, vcpus, processes) == (None, None, None):
        raise InvalidRequestError("Give --memory, --vcpus or --processes.")
    _users(name).update(user, memory=memory, vcpus=vcpus, processes=processes)


def rm(
    name: options.Name,
    users: Annotated[list[str], typer.Argument(metavar="USER", help="The users.")],
    delete_home: Annotated[bool, typer.Option("--delete-home", help="Their homes too.")] = False,
    yes: options.Yes = False,
) -> int:
    """Remove users, kill their processes and revoke their tokens. Their files stay."""
    if delete_home and not yes:
        confirm(f"Delete all that is in the home of {', '.join(users)}?")
    present = _users(name)
    return for_each(users, lambda user: present.remove(user, delete_home=delete_home))


def _users(name: str) -> Users:
    return mention_ending(Sandbox.get(name, client=connect())).users


def _row(user: UserInfo) -> tuple[str, ...]:
    return (
        user.name,
        str(user.uid),
        user.home,
        format_size(user.memory) if user.memory else "-",
        f"{user.vcpus:g}" if user.vcpus else "-",
        str(user.processes or "-"),
        "administrator" if user.administrator else "",
    )
