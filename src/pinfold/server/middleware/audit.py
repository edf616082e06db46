"""The auditor turns a call into an entry of the audit log, under the action its route declares.

An entry is made of the caller, the route's path parameters and the events that the call caused.
No body, header or other query is ever looked at, so none can leak.
"""

import contextlib
import re
from urllib.parse import parse_qsl

from starlette.types import Scope

from pinfold.control.events.notices import Notice
from pinfold.control.events.tracing import Trace
from pinfold.control.monitoring.audit_file import AuditRecord
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import NotFoundError
from pinfold.model.tokens import Caller
from pinfold.model.units import now_ms
from pinfold.server.routing.access import asks_to_resume
from pinfold.server.routing.routes import MatchedRoute

ANONYMOUS = "anonymous"
CUT_SHORT = 499
"""The status recorded for a call whose client left or whose token ended. It is nginx's."""
_NAME = re.compile(r"[\w.:/@+-]{1,384}", re.ASCII)
_SECRET = re.compile(r"(pinfold|code)_[0-9a-f]{48}|eyJ[\w-]{8,}\.")
"""The pattern of a token that someone has pasted where a name or an id belongs."""
_DETAILS = ("command_id", "terminal_id", "group", "user", "port", "service")
_RESUME = "sandbox.resume"
"""The audit action of getting a sandbox, which is a plain read unless the query asks to resume."""


class Auditor:
    """An auditor records one call: `admit` gives it the caller, and then `answer` the status."""

    def __init__(
        self, plane: ControlPlane, scope: Scope, trace: Trace, route: MatchedRoute
    ) -> None:
        self._plane = plane
        self._scope = scope
        self._trace = trace
        self._route = route
        self._action = route.access.action
        if self._action == _RESUME and not asks_to_resume(_query(scope)):
            self._action = None
        self._caller: Caller | None = None
        self._actor: Caller | None = None
        """The caller to record. For a login, this is the token that created the login."""
        self._label: str | None = None
        self._target: tuple[str | None, str | None] = None, None

    def admit(self, caller: Caller) -> None:
        """Record the caller, and look up the target's name now, since the call may delete it."""
        tokens = self._plane.tokens
        self._caller, self._actor = caller, tokens.behind(caller)
        record = tokens.record_of(self._actor)
        self._label = record.name if record else None
        if self._action:
            self._target = self._find_target(caller.project)

    def answer(self, status: int) -> None:
        caller, action = self._caller, self._action
        if status == 401 and caller and action:
            # The token ended mid-call. The call may have taken effect, and refusals can be skipped.
            status = CUT_SHORT
        if status in (401, 403):
            if caller and not action:
                self._target = self._find_target(caller.project)
        elif not caller or not action:
            return
        elif action == _RESUME and status == 200 and not self._trace.caused:
            return  # The sandbox was already running.
        self._plane.audit.record(self._entry(action or self._trace.route, status))

    def _entry(self, action: str, status: int) -> AuditRecord:
        caller, request_id, client = self._caller, self._trace.request_id, self._scope.get("client")
        address = client[0][:64] if client else None
        if not caller or not self._actor:
            return AuditRecord(now_ms(), action, status, ANONYMOUS, None, request_id, address)
        project: str | None = caller.project
        target, sandbox = self._target
        rest = map(self._route.parameters.get, _DETAILS)
        detail = " ".join(filter(None, map(_plain, rest))) or None
        if (event := self._route.access.event) and (made := self._trace.caused.get(event)):
            # An operator's action on another project's token is logged under that project.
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

    def _find_target(self, project: str) -> tuple[str | None, str | None]:
        """Return the names of the call's target and of the sandbox that the target belongs to."""
        given, route = self._route.parameters, self._route.name
        if session_id := given.get("session_id") or self._scope.get("ticket_session_id"):
            with contextlib.suppress(NotFoundError):
                name = self._plane.sessions.get(project, session_id).sandbox_name
                return name, name
            return _plain(session_id), None
        if "/images" in route or route.endswith("/builds"):
            return _plain(dict(_query(self._scope)).get("name")), None
        if (named := _plain(given.get("name"))) is None:
            other = given.get("snapshot_id") or given.get("token_id") or given.get("subscription")
            return _plain(other), None
        if "/drives/" not in route:
            return named, named
        with contextlib.suppress(NotFoundError):
            named = self._plane.drives.get(project, named).name  # It may have been an id.
        return named, None


def _query(scope: Scope) -> list[tuple[str, str]]:
    return parse_qsl(scope["query_string"].decode("latin-1"))


def _plain(text: str | None) -> str | None:
    """Return text from a URL only if it is safe to record: a name or an id, and no token."""
    return text if text and _NAME.fullmatch(text) and not _SECRET.search(text) else None


def _name_in(notice: Notice) -> str | None:
    return notice.token_id or notice.snapshot_id or notice.drive or notice.sandbox
