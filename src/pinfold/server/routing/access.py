"""Each route declares which tokens may call it, and the gate holds every caller to that.

Two checks lie elsewhere. `call.actor` and `call.command` hold a user's token to its user. Control
keeps a project to its own things, since it finds nothing without being told the project.
"""

import contextlib
import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pinfold.control.events.notices import EventType
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import ForbiddenError, NotFoundError
from pinfold.model.tokens import Caller

Query = list[tuple[str, str]]
Credential = Literal["token", "token or code", "ticket"]


class Scope(enum.IntEnum):
    """A scope says how far a token reaches. Each may do all that those before it may."""

    USER = enum.auto()
    SANDBOX = enum.auto()
    PROJECT = enum.auto()
    OPERATOR = enum.auto()


class Access(NamedTuple):
    """Access says who may call a route, and how calls are audited. See `reads` and `acts`."""

    scope: Scope
    read_only: bool
    action: str | None
    """The audit log's name for a call. Without one, only refusals are recorded."""
    event: EventType | None = None
    """The type of the event that tells the audit log what the call made or ended."""
    credential: Credential = "token"


def reads(
    scope: Scope,
    action: str | None = None,
    event: EventType | None = None,
    credential: Credential = "token",
) -> Access:
    """Open a route to tokens of `scope` or wider, including read-only ones."""
    return Access(scope, True, action, event, credential)


def acts(
    scope: Scope,
    action: str | None,
    event: EventType | None = None,
    credential: Credential = "token",
) -> Access:
    """Open a route to tokens of `scope` or wider, except read-only ones."""
    return Access(scope, False, action, event, credential)


def require_access(
    plane: ControlPlane,
    caller: Caller,
    access: Access,
    path_parameters: Iterable[tuple[str, str]],
    query: Query,
) -> None:
    """Refuse a token that is too narrow for the route, or for what the URL names."""
    for name, value in query:
        if name in ("project", "projectId"):
            require_project(caller, value, name)
    if caller.operator:
        return
    if access.scope is Scope.OPERATOR:
        raise ForbiddenError("This needs an operator's token, as `pinfold setup` makes.")
    if access.scope > _scope_of(caller):
        wanted = "sandbox" if access.scope is Scope.SANDBOX else "project"
        raise ForbiddenError(f"{_confinement(caller)} This needs one for the whole {wanted}.")
    if caller.read_only and not access.read_only:
        raise ForbiddenError("This token is read-only, so it can change and run nothing.")
    if caller.read_only and asks_to_resume(query):
        raise ForbiddenError("This token is read-only, so it cannot resume a sandbox.")
    if caller.sandbox:
        for name, value in (*path_parameters, *query):
            if name in ("name", "session_id"):
                require_sandbox(caller, _sandbox_id(plane, caller.project, name, value))


def asks_to_resume(query: Query) -> bool:
    return any(name == "resume" and value.lower() != "false" for name, value in query)


def require_project(caller: Caller, project: str | None, field: str = "projectId") -> None:
    if project and project != caller.project:
        raise ForbiddenError(
            f"{field}: this token is for the project {caller.project!r}. Name that, or none."
        )


def require_sandbox(caller: Caller, sandbox_id: str | None) -> None:
    """Refuse a token for another sandbox, without revealing whether `sandbox_id` exists."""
    if caller.sandbox and caller.sandbox.id != sandbox_id:
        raise ForbiddenError(f"{_confinement(caller)} It reaches no other.")


def _sandbox_id(plane: ControlPlane, project: str, parameter: str, value: str) -> str | None:
    with contextlib.suppress(NotFoundError):
        if parameter == "name":
            return plane.sandboxes.get(project, value).id
        return plane.sessions.get(project, value).sandbox_id
    return None


def _scope_of(caller: Caller) -> Scope:
    return Scope.USER if caller.user else Scope.SANDBOX if caller.sandbox else Scope.PROJECT


def _confinement(caller: Caller) -> str:
    user = f"the user {caller.user!r} of " if caller.user else ""
    return f"This token is for {user}the sandbox {caller.sandbox and caller.sandbox.name!r}."
