"""The `user` commands give a sandbox more Linux users."""

from typing import Annotated, NamedTuple

from pinfold.cli.commands.sandboxes.shared import open_sandbox
from pinfold.cli.options.common import AsJson, Name, Yes
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import print_record, print_records
from pinfold.cli.output.outcome import for_each
from pinfold.cli.output.questions import confirm
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import format_size
from pinfold.sdk.accounts.users import UserInfo

UserName = Annotated[str, argument("USER", "The name of the user, such as coder.")]


class LimitFlags(NamedTuple):
    """These flags limit one user, within the sandbox's own limits."""

    memory: Annotated[str | None, option("--memory SIZE", "Limit the user's memory.")] = None
    vcpus: Annotated[float | None, option("--vcpus N", "Limit its CPUs, as in 0.5.")] = None
    processes: Annotated[
        int | None, option("--processes N", "Limit it to this many processes and threads.")
    ] = None


def add(
    name: Name,
    user: UserName,
    limits: LimitFlags,
    home: Annotated[
        str | None, option("--home DIR", "Give it this home, in place of /home/USER.")
    ] = None,
    uid: Annotated[
        int | None, option("--uid N", "Give it this uid, in place of one made from its name.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Add a user with a private home and no sudo, and print the home.

    Then: pinfold exec NAME --user USER -- id
    """
    made = open_sandbox(name).users.create(user, home=home, uid=uid, **limits._asdict())
    print_record(made, made.home, as_json)


def ls(name: Name, as_json: AsJson = False) -> None:
    """List a sandbox's users, with their limits."""
    headings = ("USER", "UID", "HOME", "MEMORY", "VCPUS", "PROCESSES", "")
    print_records(open_sandbox(name).users.list(), headings, _row, as_json)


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


def update(name: Name, user: UserName, limits: LimitFlags) -> None:
    """Change a user's limits, also for what it is running. 0 lifts a limit."""
    if limits == LimitFlags():
        raise InvalidRequestError("Give --memory, --vcpus or --processes.")
    open_sandbox(name).users.update(user, **limits._asdict())


def rm(
    name: Name,
    users: Annotated[list[str], argument("USER", "The users to remove.")],
    delete_home: Annotated[bool, option("--delete-home", "Delete their homes too.")] = False,
    yes: Yes = False,
) -> int:
    """Remove users and their services, kill their processes and revoke their tokens. Files stay."""
    if delete_home and not yes:
        confirm(f"Delete all that is in the home of {', '.join(users)}?")
    present = open_sandbox(name).users
    return for_each(users, lambda user: present.remove(user, delete_home=delete_home))


user = Group("Give a sandbox more Linux users.", add, ls, update, rm)
