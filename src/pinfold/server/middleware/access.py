"""Which tokens may call which route. A route that is not listed is for a project's full tokens.

Within commands, files and terminals, `call.actor` and `call.command` hold a user's token to its
user. A project is kept to its own things by control, which finds nothing without one.
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from re import Pattern
from typing import NamedTuple

from fastapi.routing import iter_route_contexts
from starlette.routing import BaseRoute

from pinfold.control.plane import ControlPlane
from pinfold.model.errors import ForbiddenError, NotFoundError
from pinfold.model.tokens import Caller
from pinfold.server.routes import DRIVES, EXTRAS, OLDER_DRIVES, SANDBOXES, SESSION, SESSION_EXTRAS

WEBSOCKET = "WEBSOCKET"
NO_ROUTE = "unknown"
TICKET_PATH = f"{EXTRAS}/interactive"
LOGINS_PATH = f"{EXTRAS}/logins"

Query = list[tuple[str, str]]


class Scope(enum.IntEnum):
    """Each may do all that those before it may."""

    USER = enum.auto()
    SANDBOX = enum.auto()
    PROJECT = enum.auto()
    OPERATOR = enum.auto()


class Need(NamedTuple):
    scope: Scope
    only_reads: bool


def _reads(scope: Scope, *routes: str) -> dict[str, Need]:
    return dict.fromkeys(routes, Need(scope, only_reads=True))


def _acts(scope: Scope, *routes: str) -> dict[str, Need]:
    return dict.fromkeys(routes, Need(scope, only_reads=False))


_SANDBOX, _SANDBOX_EXTRAS = f"{SANDBOXES}/{{name}}", f"{EXTRAS}/sandboxes/{{name}}"
_COMMAND = f"{SESSION}/cmd/{{command_id}}"
_TERMINAL = f"{SESSION_EXTRAS}/terminals/{{terminal_id}}"
_DRIVE, _OLDER_DRIVE = f"{DRIVES}/{{name}}", f"{OLDER_DRIVES}/{{name}}"
_DRIVE_EXTRAS = f"{EXTRAS}/drives/{{name}}"
_SNAPSHOT = f"{SANDBOXES}/snapshots/{{snapshot_id}}"
_USER, _GROUP = f"{SESSION_EXTRAS}/users/{{user}}", f"{SESSION_EXTRAS}/groups/{{group}}"

NEEDS = {
    **_reads(
        Scope.USER,
        f"GET {EXTRAS}/whoami",
        # A login allows what its token does, so even a read-only token may have one.
        f"POST {LOGINS_PATH}",
        f"POST {LOGINS_PATH}/codes",
        f"DELETE {LOGINS_PATH}/current",
        f"GET {_SANDBOX}",
        f"GET {SESSION}",
        f"GET {SESSION}/cmd",
        f"GET {_COMMAND}",
        f"GET {_COMMAND}/logs",
        f"POST {SESSION}/fs/read",
        f"POST {SESSION_EXTRAS}/fs/stat",
        f"POST {SESSION_EXTRAS}/fs/list",
        f"POST {SESSION_EXTRAS}/fs/archive",
    ),
    **_acts(
        Scope.USER,
        f"POST {SESSION}/cmd",
        f"POST {_COMMAND}/kill",
        f"POST {_COMMAND}/stdin",
        f"POST {SESSION_EXTRAS}/cmd/{{command_id}}/stdin",
        f"POST {SESSION_EXTRAS}/cmd/{{command_id}}/resize",
        f"POST {SESSION}/fs/write",
        f"POST {SESSION}/fs/mkdir",
        f"POST {SESSION_EXTRAS}/fs/remove",
        f"POST {SESSION}/interactive",
        f"{WEBSOCKET} {TICKET_PATH}",
        f"POST {SESSION_EXTRAS}/terminals",
        f"GET {SESSION_EXTRAS}/terminals",
        f"GET {_TERMINAL}",
        f"DELETE {_TERMINAL}",
        f"GET {_TERMINAL}/screen",
        f"POST {_TERMINAL}/resize",
    ),
    **_reads(
        Scope.SANDBOX,
        f"GET {SANDBOXES}/sessions",
        f"GET {EXTRAS}/activity",
        f"GET {EXTRAS}/events",
        f"GET {EXTRAS}/warnings",
        f"GET {_SANDBOX_EXTRAS}/network/log",
        f"GET {_SANDBOX_EXTRAS}/network/suggestion",
        f"GET {SESSION_EXTRAS}/users",
        f"GET {SESSION_EXTRAS}/groups",
        f"GET {EXTRAS}/tokens",
    ),
    **_acts(
        Scope.SANDBOX,
        f"POST {SESSION}/stop",
        f"POST {SESSION}/extend-timeout",
        f"POST {_SANDBOX_EXTRAS}/preview-token",
        f"{WEBSOCKET} {SESSION_EXTRAS}/ports/{{port}}",
        f"POST {SESSION_EXTRAS}/users",
        f"PATCH {_USER}",
        f"DELETE {_USER}",
        f"POST {SESSION_EXTRAS}/groups",
        f"DELETE {_GROUP}",
        f"PUT {_GROUP}/members/{{user}}",
        f"DELETE {_GROUP}/members/{{user}}",
        f"POST {EXTRAS}/tokens",
        f"DELETE {EXTRAS}/tokens/{{token_id}}",
    ),
    **_reads(
        Scope.PROJECT,
        f"GET {SANDBOXES}",
        f"GET {SANDBOXES}/snapshots",
        f"GET {SANDBOXES}/snapshots/tree",
        f"GET {_SNAPSHOT}",
        f"GET {EXTRAS}/snapshots/{{snapshot_id}}/export",
        f"GET {DRIVES}",
        f"GET {_DRIVE}",
        f"GET {OLDER_DRIVES}",
        f"GET {_OLDER_DRIVE}",
        f"GET {_DRIVE_EXTRAS}/versions",
        f"GET {_DRIVE_EXTRAS}/diff",
        f"GET {_DRIVE_EXTRAS}/export",
        f"GET {EXTRAS}/images",
        f"GET {EXTRAS}/engines",
        f"GET {EXTRAS}/storage",
        f"GET {EXTRAS}/capacity",
        f"GET {EXTRAS}/audit",
        "GET /metrics",  # The route narrows this to one project.
        f"GET {EXTRAS}/network/presets",
        f"GET {EXTRAS}/network/jwks",
    ),
    # A sandbox's configuration is here, since it names drives, snapshots, secrets and limits.
    **_acts(
        Scope.PROJECT,
        "POST /v3/sandboxes",
        f"POST {SANDBOXES}",
        f"PATCH {_SANDBOX}",
        f"DELETE {_SANDBOX}",
        f"POST {_SANDBOX}/fork",
        f"POST {SESSION}/network-policy",
        f"POST {SESSION}/snapshot",
        f"DELETE {_SNAPSHOT}",
        f"POST {EXTRAS}/snapshots/import",
        f"POST {_DRIVE}",
        f"DELETE {_DRIVE}",
        f"POST {_DRIVE}/fork",
        f"POST {_OLDER_DRIVE}",
        f"DELETE {_OLDER_DRIVE}",
        f"POST {_OLDER_DRIVE}/fork",
        f"PATCH {_DRIVE_EXTRAS}",
        f"POST {_DRIVE_EXTRAS}/restore",
        f"POST {_DRIVE_EXTRAS}/import",
        f"POST {EXTRAS}/images/pull",
        f"POST {EXTRAS}/images/import",
        f"DELETE {EXTRAS}/images",
        f"POST {EXTRAS}/gc",
        f"POST {EXTRAS}/engines/microvm/prepare",
    ),
    **_acts(Scope.OPERATOR, f"POST {EXTRAS}/images/build"),
}
_UNLISTED = Need(Scope.PROJECT, only_reads=False)


def named_routes(routes: Sequence[BaseRoute]) -> Iterator[tuple[str, str, Pattern[str]]]:
    """The method, the template and its pattern, in the order that the router tries them."""
    for route in iter_route_contexts(routes):
        for method in route.methods or (WEBSOCKET,):
            yield method, route.path or "", route.path_regex


class RouteTable:
    def __init__(self, routes: Sequence[BaseRoute]) -> None:
        self._routes: dict[str, list[tuple[Pattern[str], str]]] = {}
        for method, template, pattern in named_routes(routes):
            self._routes.setdefault(method, []).append((pattern, f"{method} {template}"))

    def find(self, method: str, path: str) -> tuple[str, dict[str, str]]:
        """The route, as `METHOD TEMPLATE` or NO_ROUTE, and the path's parameters."""
        for pattern, route in self._routes.get(method, ()):
            if found := pattern.match(path):
                return route, found.groupdict()
        return NO_ROUTE, {}


class Access:
    def __init__(self, plane: ControlPlane, routes: Sequence[BaseRoute]) -> None:
        self._plane = plane
        self._routes = RouteTable(routes)

    def check(self, caller: Caller, method: str, path: str, query: Query) -> None:
        for name, value in query:
            if name in ("project", "projectId"):
                require_project(caller, value, name)
        if caller.operator:
            return
        route, parameters = self._routes.find(method, path)
        need = NEEDS.get(route, _UNLISTED)
        if need.scope is Scope.OPERATOR:
            raise ForbiddenError("This needs an operator's token, as `pinfold setup` makes.")
        if need.scope > _scope_of(caller):
            wanted = "sandbox" if need.scope is Scope.SANDBOX else "project"
            raise ForbiddenError(f"{_confinement(caller)} This needs one for the whole {wanted}.")
        if caller.read_only and not need.only_reads:
            raise ForbiddenError("This token is read-only, so it can change and run nothing.")
        if caller.read_only and any(k == "resume" and v.lower() != "false" for k, v in query):
            raise ForbiddenError("This token is read-only, so it cannot resume a sandbox.")
        if caller.sandbox:
            for name, value in (*parameters.items(), *query):
                if name in ("name", "session_id"):
                    require_sandbox(caller, self._sandbox_id(caller.project, name, value))

    def _sandbox_id(self, project: str, parameter: str, value: str) -> str | None:
        with contextlib.suppress(NotFoundError):
            if parameter == "name":
                return self._plane.sandboxes.get(project, value).id
            return self._plane.sessions.get(project, value).sandbox_id
        return None


def require_project(caller: Caller, project: str | None, field: str = "projectId") -> None:
    if project and project != caller.project:
        raise ForbiddenError(
            f"{field}: this token is for the project {caller.project!r}. Name that, or none."
        )


def require_sandbox(caller: Caller, sandbox_id: str | None) -> None:
    """The answer is the same for another sandbox as for none, so it tells of no other."""
    if caller.sandbox and caller.sandbox.id != sandbox_id:
        raise ForbiddenError(f"{_confinement(caller)} It reaches no other.")


def _scope_of(caller: Caller) -> Scope:
    return Scope.USER if caller.user else Scope.SANDBOX if caller.sandbox else Scope.PROJECT


def _confinement(caller: Caller) -> str:
    user = f"the user {caller.user!r} of " if caller.user else ""
    return f"This token is for {user}the sandbox {caller.sandbox and caller.sandbox.name!r}."
