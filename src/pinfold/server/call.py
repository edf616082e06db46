"""What routes ask for: who is calling, and which page of a list."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Query
from starlette.requests import Request

from pinfold.control.live import LiveSession
from pinfold.control.plane import ControlPlane
from pinfold.control.tokens import Caller
from pinfold.model.errors import ForbiddenError
from pinfold.model.records import PageRequest
from pinfold.server.gate import allow_body

MAX_PAGE = 100


@dataclass(frozen=True, slots=True)
class CallContext:
    request: Request
    plane: ControlPlane
    caller: Caller

    @property
    def project(self) -> str:
        return self.caller.project

    def running(self, session_id: str) -> LiveSession:
        return self.plane.sessions.running(self.project, session_id)

    def routes(self, sandbox_id: str) -> list[dict[str, object]]:
        url = self.request.app.state.preview_url
        previews = self.plane.previews.of(sandbox_id)
        return [{"port": p.port, "url": url(p), "subdomain": p.subdomain} for p in previews]

    def require_operator(self) -> None:
        if not self.caller.operator:
            raise ForbiddenError("This needs an operator's token, as `pinfold setup` makes.")

    def upload(self, limit: int) -> AsyncIterator[bytes]:
        allow_body(self.request.scope, limit)
        return self.request.stream()


async def _call(request: Request) -> CallContext:
    return CallContext(request, request.app.state.plane, request.scope["caller"])


async def _page(
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 20,
    cursor: Annotated[str | None, Query(max_length=1024)] = None,
    order: Annotated[Literal["asc", "desc"], Query(alias="sortOrder")] = "desc",
) -> PageRequest:
    return PageRequest(limit, cursor, descending=order == "desc")


Call = Annotated[CallContext, Depends(_call)]
Paging = Annotated[PageRequest, Depends(_page)]
NamePrefix = Annotated[str | None, Query(alias="namePrefix", max_length=128)]
