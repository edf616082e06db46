"""What the audit log calls each route, and how a call becomes an entry.

An entry is made of the caller, the route's path parameters and the events that the call caused.
No body, header or other query is ever looked at, so none can leak.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl

from starlette.types import Scope

from pinfold.control.monitoring.audit_file import AuditRecord
from pinfold.control.monitoring.notices import EventType, Notice
from pinfold.control.monitoring.tracing import Trace
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import NotFoundError
from pinfold.model.tokens import Caller
from pinfold.model.units import now_ms
from pinfold.server.middleware.access import LOGINS_PATH, NEEDS, NO_ROUTE, TICKET_PATH, WEBSOCKET
from pinfold.server.routes import DRIVES, EXTRAS, OLDER_DRIVES, SANDBOXES, SESSION, SESSION_EXTRAS

ANONYMOUS = "anonymous"
CUT_SHORT = 499
"""As nginx logs a client that has left."""
_NAME = re.compile(r"[\w.:/@+-]{1,384}", re.ASCII)
_SECRET = re.compile(r"(pinfold|code)_[0-9a-f]{48}|eyJ[\w-]{8,}\.")
"""A token that someone has pasted where a name or an id belongs."""

_SANDBOX, _SANDBOX_EXTRAS = f"{SANDBOXES}/{{name}}", f"{EXTRAS}/sandboxes/{{name}}"
_COMMAND, _COMMAND_EXTRAS = f"{SESSION}/cmd/{{command_id}}", f"{SESSION_EXTRAS}/cmd/{{command_id}}"
_TERMINAL = f"{SESSION_EXTRAS}/terminals/{{terminal_id}}"
_DRIVE, _OLDER_DRIVE = f"{DRIVES}/{{name}}", f"{OLDER_DRIVES}/{{name}}"
_DRIVE_EXTRAS = f"{EXTRAS}/drives/{{name}}"
_USER, _GROUP = f"{SESSION_EXTRAS}/users/{{user}}", f"{SESSION_EXTRAS}/groups/{{group}}"
_GET_SANDBOX = f"GET {_SANDBOX}"

ACTIONS: dict[str, str | None] = {
    "POST /v3/sandboxes": "sandbox.create",
    f"POST {SANDBOXES}": "sandbox.create",
    f"PATCH {_SANDBOX}": "sandbox.update",
    f"DELETE {_SANDBOX}": "sandbox.delete",
    f"POST {_SANDBOX}/fork": "sandbox.fork",
    f"POST {SESSION}/stop": "sandbox.stop",
    f"POST {SESSION}/extend-timeout": "sandbox.extend",
    f"POST {SESSION}/network-policy": "network.update",
    f"POST {_SANDBOX_EXTRAS}/preview-token": "preview.share",
    f"{WEBSOCKET} {SESSION_EXTRAS}/ports/{{port}}": "port.connect",
    f"POST {SESSION}/cmd": "command.run",
    f"POST {_COMMAND}/kill": "command.kill",
    f"POST {_COMMAND}/stdin": "stdin.write",
    f"POST {_COMMAND_EXTRAS}/stdin": "stdin.write",
    f"POST {_COMMAND_EXTRAS}/resize": "terminal.resize",
    f"POST {SESSION}/fs/read": "file.read",
    f"POST {SESSION}/fs/write": "file.write",
    f"POST {SESSION}/fs/mkdir": "file.mkdir",
    f"POST {SESSION_EXTRAS}/fs/stat": "file.stat",
    f"POST {SESSION_EXTRAS}/fs/list": "file.list",
    f"POST {SESSION_EXTRAS}/fs/archive": "file.archive",
    f"POST {SESSION_EXTRAS}/fs/remove": "file.remove",
    f"POST {SESSION}/interactive": "terminal.ticket",
    f"{WEBSOCKET} {TICKET_PATH}": "terminal.connect",
    f"POST {SESSION_EXTRAS}/terminals": "terminal.start",
    f"DELETE {_TERMINAL}": "terminal.close",
    f"GET {_TERMINAL}/screen": "terminal.read",
    f"POST {_TERMINAL}/resize": "terminal.resize",
    # Closed to read-only tokens, but they only describe.
    f"GET {SESSION_EXTRAS}/terminals": None,
    f"GET {_TERMINAL}": None,
    f"POST {SESSION_EXTRAS}/users": "user.create",
    f"PATCH {_USER}": "user.update",
    f"DELETE {_USER}": "user.delete",
    f"POST {SESSION_EXTRAS}/groups": "group.create",
    f"DELETE {_GROUP}": "group.delete",
    f"PUT {_GROUP}/members/{{user}}": "group.join",
    f"DELETE {_GROUP}/members/{{user}}": "group.leave",
    f"POST {SESSION}/snapshot": "snapshot.create",
    f"DELETE {SANDBOXES}/snapshots/{{snapshot_id}}": "snapshot.delete",
    f"GET {EXTRAS}/snapshots/{{snapshot_id}}/export": "snapshot.export",
    f"POST {EXTRAS}/snapshots/import": "snapshot.import",
    f"POST {_DRIVE}": "drive.create",
    f"DELETE {_DRIVE}": "drive.delete",
    f"POST {_DRIVE}/fork": "drive.fork",
    f"POST {_OLDER_DRIVE}": "drive.create",
    f"DELETE {_OLDER_DRIVE}": "drive.delete",
    f"POST {_OLDER_DRIVE}/fork": "drive.fork",
    f"PATCH {_DRIVE_EXTRAS}": "drive.update",
    f"POST {_DRIVE_EXTRAS}/restore": "drive.restore",
    f"GET {_DRIVE_EXTRAS}/export": "drive.export",
    f"POST {_DRIVE_EXTRAS}/import": "drive.import",
    f"POST {EXTRAS}/images/pull": "image.pull",
    f"POST {EXTRAS}/images/import": "image.import",
    f"POST {EXTRAS}/images/build": "image.build",
    f"DELETE {EXTRAS}/images": "image.delete",
    f"POST {EXTRAS}/gc": "storage.gc",
    f"POST {EXTRAS}/engines/microvm/prepare": "engine.prepare",
    f"POST {EXTRAS}/tokens": "token.create",
    f"DELETE {EXTRAS}/tokens/{{token_id}}": "token.revoke",
    f"POST {LOGINS_PATH}": "login.create",
    f"POST {LOGINS_PATH}/codes": "login.link",
    f"DELETE {LOGINS_PATH}/current": "login.end",
}
"""An acting route that is missing here is still recorded, under its method and template."""

_MAKES: dict[str, EventType] = {
    "sandbox.create": "sandbox.created",
    "sandbox.fork": "sandbox.created",
    "snapshot.create": "snapshot.created",
    "snapshot.import": "snapshot.created",
    "drive.fork": "drive.created",
    "token.create": "token.created",
    "token.revoke": "token.revoked",
    "login.create": "token.created",
    "login.end": "token.revoked",
}
"""The event that names what an action made, or ended."""


class _Place(NamedTuple):
    target: str | None = None
    sandbox: str | None = None


class Auditor:
    """Of one call. `admit` it once its token is known, and `answer` it once its status is."""

    def __init__(
        self, plane: ControlPlane, scope: Scope, trace: Trace, parameters: Mapping[str, str]
    ) -> None:
        self._plane = plane
        self._scope = scope
        self._trace = trace
        self._parameters = parameters
        self._action = _action_of(trace.route, scope)
        self._caller: Caller | None = None
        self._actor: Caller | None = None
        self._label: str | None = None
        self._place = _Place()

    def admit(self, caller: Caller) -> None:
        """Names are looked up now, since the call may delete what bears them."""
        tokens = self._plane.tokens
        self._caller, self._actor = caller, tokens.behind(caller)
        record = tokens.record_of(self._actor)
        self._label = record.name if record else None
        if self._action:
            self._place = self._find_place(caller.project)

    def answer(self, status: int) -> None:
        caller, action = self._caller, self._action
        if status == 401 and caller and action:
            # Its token ended under it. It may have taken effect, and refusals can be skipped.
            status = CUT_SHORT
        if status in (401, 403):
            if caller and not action:
                self._place = self._find_place(caller.project)
        elif not caller or not action:
            return
        elif action == "sandbox.resume" and status == 200 and not self._trace.caused:
            return  # It was running.
        self._plane.audit.record(self._entry(action or self._trace.route, status))

    def _entry(self, action: str, status: int) -> AuditRecord:
        caller, request_id, client = self._caller, self._trace.request_id, self._scope.get("client")
        address = client[0][:64] if client else None
        if not caller or not self._actor:
            return AuditRecord(now_ms(), action, status, ANONYMOUS, None, request_id, address)
        project: str | None = caller.project
        target, sandbox = self._place
        rest = (
            self._parameters.get(key)
            for key in ("command_id", "terminal_id", "group", "user", "port")
        )
        detail = " ".join(filter(None, map(_plain, rest))) or None
        if action in _MAKES and (made := self._trace.caused.get(_MAKES[action])):
            # An operator's act on another project's token is that project's business.
            project, sandbox = made.audience.project, sandbox or made.sandbox
            if target in (None, name := _name_in(made)):
                target = name
            else:
                detail = name
        return AuditRecord(
            time=now_ms(),
            action=action,
            status=status,
            subject=self._actor.subject,
            project=project,
            request_id=request_id,
            address=address,
            actor_name=self._label,
            actor_sandbox=caller.sandbox.name if caller.sandbox else None,
            actor_user=caller.user,
            login=caller.is_login,
            target=target,
            sandbox=sandbox,
            detail=detail,
        )

    def _find_place(self, project: str) -> _Place:
        given, route = self._parameters, self._trace.route
        if session_id := given.get("session_id") or self._scope.get("ticket_session_id"):
            with contextlib.suppress(NotFoundError):
                name = self._plane.sessions.get(project, session_id).sandbox_name
                return _Place(name, name)
            return _Place(_plain(session_id))
        if route.endswith(("/images", "/images/import")):
            return _Place(_plain(dict(_query(self._scope)).get("name")))
        if (named := _plain(given.get("name"))) is None:
            return _Place(_plain(given.get("snapshot_id") or given.get("token_id")))
        if "/drives/" not in route:
            return _Place(named, named)
        with contextlib.suppress(NotFoundError):
            named = self._plane.drives.get(project, named).name  # It may have been an id.
        return _Place(named)


def _action_of(route: str, scope: Scope) -> str | None:
    if route in ACTIONS:
        return ACTIONS[route]
    if route == _GET_SANDBOX:
        resumes = any(key == "resume" and value.lower() != "false" for key, value in _query(scope))
        return "sandbox.resume" if resumes else None
    only_reads = route.startswith("GET ") and route in NEEDS and NEEDS[route].only_reads
    return None if only_reads or route == NO_ROUTE else route


def _query(scope: Scope) -> list[tuple[str, str]]:
    return parse_qsl(scope["query_string"].decode("latin-1"))


def _plain(text: str | None) -> str | None:
    return text if text and _NAME.fullmatch(text) and not _SECRET.search(text) else None


def _name_in(notice: Notice) -> str | None:
    return notice.token_id or notice.snapshot_id or notice.drive or notice.sandbox
