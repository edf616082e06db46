"""This route reads the audit log. `middleware.audit` writes it."""

import re
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from pinfold.control.monitoring.audit_file import AuditRecord
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Page
from pinfold.server.routing.access import Scope, reads
from pinfold.server.routing.answers import Answer, Pagination, Reader, Shape
from pinfold.server.routing.call import Call, Paging
from pinfold.server.routing.routes import EXTRAS, Routes

routes = Routes("monitoring")

_ID = re.compile(r"aud_([0-9a-f]{14})")
Filter = Annotated[str | None, Query(max_length=512)]


class AuditActor(Shape[AuditRecord]):
    """An actor is who made a call. `name`, `sandbox` and `user` are those of its token."""

    read = Reader[AuditRecord]()
    subject: str
    """A token's id, `oidc:SUBJECT`, `anonymous`, or `visitor` for a preview's."""
    name: str | None = read(lambda r: r.actor_name)
    sandbox: str | None = read(lambda r: r.actor_sandbox)
    user: str | None = read(lambda r: r.actor_user)
    login: bool | None = read(lambda r: True if r.login else None)
    """Whether it acted through the dashboard."""


class AuditEntry(Shape[AuditRecord]):
    """An entry of the audit log says who did what to what, and how the server answered."""

    read = Reader[AuditRecord]()
    id: str
    time: int
    request_id: str | None
    project: str | None
    actor: AuditActor = read(AuditActor.of)
    address: str | None
    action: str
    target: str | None
    sandbox: str | None
    detail: str | None
    """The command, terminal, user, group or port in the path, or what a fork or a snapshot made."""
    count: int | None = read(lambda r: r.calls)
    """How many unrecorded calls an `audit.skipped` or an `audit.lost` stands for."""
    status: int


Entries = Answer("AuditEntries", entries=list[AuditEntry], pagination=Pagination)


@routes.add("GET", EXTRAS + "/audit", reads(Scope.PROJECT), Entries)
async def list_audit_entries(
    call: Call,
    page: Paging,
    sandbox: Filter = None,
    action: Filter = None,
    subject: Filter = None,
    target: Filter = None,
    request_id: Annotated[str | None, Query(alias="requestId", max_length=64)] = None,
) -> Response:
    """List audit entries, of every project for an operator. An entry's id serves as a cursor."""
    wanted = {
        "project": call.visible_project,
        "sandbox": sandbox,
        "action": action,
        "subject": subject,
        "target": target,
        "request_id": request_id,
    }
    found = await call.plane.audit.select(
        {field: value for field, value in wanted.items() if value},
        _serial(page.cursor) if page.cursor else None,
        descending=page.descending,
        limit=page.limit + 1,
    )
    shown = found[: page.limit]
    following = _id(shown[-1][0]) if len(found) > page.limit else None
    entries = [AuditEntry.of(record, id=_id(serial)) for serial, record in shown]
    return Entries(entries=entries, pagination=Pagination.of(Page(shown, following)))


def _id(serial: int) -> str:
    return f"aud_{serial:014x}"


def _serial(cursor: str) -> int:
    if not (found := _ID.fullmatch(cursor)):
        raise InvalidRequestError("cursor: pass the last page's pagination.next, or an entry's id.")
    return int(found[1], 16)
