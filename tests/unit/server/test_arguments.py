"""A route gets the arguments that FastAPI, which writes the OpenAPI document, would give it."""

import json
from typing import Annotated, Literal

import httpx
import pytest
from fastapi import FastAPI, Header, Query
from fastapi.exceptions import RequestValidationError
from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse

from pinfold.model.errors import InvalidRequestError
from pinfold.server.routing import fields
from pinfold.server.routing.access import Scope, acts
from pinfold.server.routing.call import Paging
from pinfold.server.routing.routes import Routes, RouteTable

pytestmark = pytest.mark.anyio

JSON = {"content-type": "application/json"}
routes = Routes("things")


class ThingBody(fields.Body):
    size: fields.Count = 1


@routes.add("POST", "/query/{name}", acts(Scope.PROJECT, "thing.find"))
async def find(
    name: str,
    page: Paging,
    kind: Annotated[Literal["a", "b"], Query(alias="ofKind")],
    tags: Annotated[list[str] | None, Query(max_length=2)] = None,
    x_cwd: Annotated[str | None, Header(max_length=3)] = None,
):
    return JSONResponse([name, page.limit, page.descending, kind, tags, x_cwd])


@routes.add("POST", "/required", acts(Scope.PROJECT, "thing.create"))
async def create(body: ThingBody):
    return JSONResponse(body.size)


@routes.add("POST", "/optional", acts(Scope.PROJECT, "thing.update"))
async def update(body: ThingBody | None = None):
    return JSONResponse(body and body.size)


async def ours(scope, receive, send):
    matched = RouteTable(routes.declared).find("POST", scope["path"])
    request = Request(scope | {"path_params": matched.parameters}, receive)
    try:
        response = await matched.route.arguments.call(request)
    except InvalidRequestError as error:
        response = JSONResponse(error.message.partition(":")[0], 400)
    await response(scope, receive, send)


async def name_the_field(request, error):
    where, *path = error.errors()[0]["loc"]
    return JSONResponse(path[0] if path and isinstance(path[0], str) else where, 400)


@pytest.mark.parametrize(
    ("url", "headers", "content"),
    [
        *(
            (f"/query/n?{query}", {}, b"")
            for query in (
                *("", "kind=a", "ofKind=", "ofKind=a", "ofKind=a&ofKind=b", "ofKind=c&limit=0"),
                *("ofKind=a&limit=5&sortOrder=asc", "ofKind=a&limit=", "ofKind=a&tags="),
                *("ofKind=a&tags=1&tags=2", "ofKind=a&tags=1&tags=2&tags=3"),
            )
        ),
        *(("/query/n?ofKind=a", {"X-Cwd": cwd}, b"") for cwd in ("", "/a", "/long")),
        *(
            (url, JSON, content)
            for url in ("/required", "/optional")
            for content in (b"", b"null", b"{}", b"[]", b"{", b'{"size":2}', b'{"size":0}')
        ),
        ("/required", JSON, json.dumps({"size": 2}).encode("utf-16")),
        ("/required", {}, b"{}"),
        *(
            ("/optional", {"content-type": kind}, b"{}")
            for kind in ("text/plain", "text/json", "Application/JSON ; x=y", "application/a+json")
        ),
    ],
)
async def test_the_values_and_the_first_refusal_are_fastapis(url, headers, content):
    fastapi = FastAPI(exception_handlers={RequestValidationError: name_the_field})
    fastapi.router.routes.extend(routes.declared)
    answers = []
    for app in (ours, fastapi):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            answer = await client.post(f"http://test{url}", headers=headers, content=content)
        answers.append((answer.status_code, answer.json()))
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("kind", "given"),
    [(fields.Arguments, [0] * 5000), (fields.Environment, {str(n): 0 for n in range(5000)})],
    ids=["args", "env"],
)
def test_a_long_command_line_is_not_described_fault_by_fault(kind, given):
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(kind).validate_python(given)
    assert caught.value.error_count() == 1
