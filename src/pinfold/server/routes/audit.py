"""Reading the audit log."""

import re
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import Response

from pinfold.control.monitoring.audit_file import AuditRecord
from pinfold.model.errors import InvalidRequestError
from pinfold.model.records import Page
from pinfold.server import fields, present, shapes
from pinfold.server.call import Call, Paging
from pinfold.server.present import Json, answer, described, without_absent
from pinfold.server.routes import EXTRAS

router = APIRouter(tags=["monitoring"])

_ID = re.compile(r"aud_([0-9a-f]{14})")
Filter = Annotated[str | None, Query(max_length=512)]


class AuditActor(fields.Body):
    subject: str
    name: str | None = None
    sandbox: str | None = None
    user: str | None = None
    login: bool | None = None


class AuditEntry(fields.Body):
    id: str
    time: int
    request_id: str | None = None
    project: str | None = None
    actor: AuditActor
    address: str | None = None
    action: str
    target: str | None = None
    sandbox: str | None = None
    detail: str | None = None
    count: int | None = None
    status: int


Many = described("AuditEntries", entries=list[AuditEntry], pagination=shapes.Pagination)


@router.get(EXTRAS + "/audit", response_model=Many)
async def list_audit_entries(
    call: Call,
    page: Paging,
    sandbox: Filter = None,
    action: Filter = None,
    subject: Filter = None,
    target: Filter = None,
    request_id: Annotated[str | None, Query(alias="requestId", max_length=64)] = None,
) -> Response:
    wanted = {
        "project": None if call.caller.operator else call.project,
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
    return answer(**present.page("entries", Page(shown, following), lambda row: _entry(*row)))


def _id(serial: int) -> str:
    return f"aud_{serial:014x}"


def _serial(cursor: str) -> int:
    if not (found := _ID.fullmatch(cursor)):
        raise InvalidRequestError("cursor: pass the last page's pagination.next, or an entry's id.")
    return int(found[1], 16)


def _entry(serial: int, entry: AuditRecord) -> Json:
    return without_absent(
        id=_id(serial),
        time=entry.time,
        requestId=entry.request_id,
        project=entry.project,
        actor=without_absent(
            subject=entry.subject,
            name=entry.actor_name,
            sandbox=entry.actor_sandbox,
            user=entry.actor_user,
            login=True if entry.login else None,
        ),
        address=entry.address,
        action=entry.action,
        target=entry.target,
        sandbox=entry.sandbox,
        detail=entry.detail,
        count=entry.calls,
        status=entry.status,
    )
