"""Reads the audit log, which says who did what on a server."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, final

from pinfold.sdk.records import Record, Wire, parse
from pinfold.sdk.transport.api import Api
from pinfold.sdk.transport.client import Client
from pinfold.sdk.transport.facade import iterated, static


@dataclass(frozen=True, kw_only=True)
class AuditEntry(Record):
    """An audit entry records one action: who did what, and with what result."""

    id: str
    time: datetime
    request_id: str | None
    project: str | None
    subject: Annotated[str, Wire("actor.subject")]
    """Who acted: a token's id, `oidc:SUBJECT`, `anonymous` or `server`."""
    token_name: Annotated[str | None, Wire("actor.name")]
    address: str | None
    """The address that the request came from."""
    action: str
    """What was done, such as `command.run`."""
    target: str | None
    sandbox: str | None
    detail: str | None
    status: int
    """The HTTP status of the answer."""


@final
class AsyncAudit:
    """Reads the audit log of the token's project, or of every project with an operator's token."""

    @staticmethod
    async def list(
        *,
        sandbox: str | None = None,
        action: str | None = None,
        subject: str | None = None,
        target: str | None = None,
        request_id: str | None = None,
        client: Client | None = None,
    ) -> AsyncGenerator[AuditEntry, None]:
        """List the entries that have all the values given, newest first."""
        query = {
            "sandbox": sandbox,
            "action": action,
            "subject": subject,
            "target": target,
            "requestId": request_id,
        }
        async with aclosing(Api.of(client).pages("/pinfold/v1/audit", "entries", query)) as found:
            async for raw in found:
                yield parse(AuditEntry, raw)


@final
class Audit:
    """Reads the audit log of the token's project, or of every project with an operator's token."""

    list = static(iterated(AsyncAudit.list))
