"""A route's function gets its arguments from the request, as its signature declares them.

FastAPI reads the signature, documents it and validates each value. Its own way of finding the
values is not used: it works through the signature anew for every request.
"""

import json
import typing
from collections.abc import Mapping
from typing import Any

from fastapi.dependencies.models import Dependant
from starlette.requests import ClientDisconnect, Request

from pinfold.model.errors import InvalidRequestError

_ABSENT = object()
_MAX_FIELD_CHARACTERS = 200


class Arguments:
    """Reads the arguments of one function. Its dependencies are async functions, read likewise."""

    def __init__(self, declared: Dependant) -> None:
        assert declared.call
        assert len(declared.body_params) <= 1, "a route takes its whole body as one argument"
        self._function = declared.call
        self._connection = declared.http_connection_param_name
        self._dependencies = [(str(each.name), Arguments(each)) for each in declared.dependencies]
        self._takes_body = bool(declared.body_params)
        self._fields = [
            (place, field, _is_list(field.field_info.annotation))
            for place, fields in (
                ("path", declared.path_params),
                ("query", declared.query_params),
                ("header", declared.header_params),
                ("body", declared.body_params),
            )
            for field in fields
        ]

    async def call(self, request: Request) -> Any:
        """Call the function, or raise InvalidRequestError for its first invalid argument."""
        body = await _read_body(request) if self._takes_body else _ABSENT
        arguments: dict[str, Any] = {self._connection: request} if self._connection else {}
        for name, dependency in self._dependencies:
            arguments[name] = await dependency.call(request)
        for place, field, is_list in self._fields:
            given = body if place == "body" else _find(request, place, field.alias, is_list)
            where = (place,) if place == "body" else (place, field.alias)
            if given is not _ABSENT:
                arguments[field.name], problems = field.validate(given, loc=where)
                if problems:
                    raise _invalid(problems[0])
            elif field.field_info.is_required():
                raise _invalid({"loc": where, "type": "missing", "msg": "Field required"})
            else:
                arguments[field.name] = field.default
        return await self._function(**arguments)


def _is_list(annotation: Any) -> bool:
    """Say whether a parameter is a list, or an optional one, and so may be given many times."""
    choices = (annotation, *typing.get_args(annotation))
    return any(typing.get_origin(each) is list for each in choices)


def _find(request: Request, place: str, name: str, is_list: bool) -> object:
    if place == "path":
        return request.path_params[name]
    given = request.query_params if place == "query" else request.headers
    return (given.getlist(name) or _ABSENT) if is_list else given.get(name, _ABSENT)


async def whole_body(request: Request) -> bytes:
    """Receive a request's body, without the async generator that `request.body` sets up."""
    body = bytearray()
    while (message := await request.receive())["type"] == "http.request":
        body += message.get("body", b"")
        if not message.get("more_body"):
            return bytes(body)
    raise ClientDisconnect


async def _read_body(request: Request) -> object:
    """Return the parsed body, or its bytes if it does not claim to be JSON, which are invalid."""
    try:
        if not (content := await whole_body(request)):
            return _ABSENT
        return json.loads(content) if _is_json(request.headers.get("content-type", "")) else content
    except json.JSONDecodeError as error:
        message = f"body: not valid JSON at character {error.pos}: {error.msg}."
        raise InvalidRequestError(message) from None
    except (ValueError, RecursionError, ClientDisconnect):
        raise InvalidRequestError("body: cannot be read as JSON in UTF-8.") from None


def _is_json(content_type: str) -> bool:
    kind, _, subtype = content_type.partition(";")[0].strip().lower().partition("/")
    return kind == "application" and (subtype == "json" or subtype.endswith("+json"))


def _invalid(problem: Mapping[str, Any]) -> InvalidRequestError:
    """Describe a validation error without quoting the value, which may be a secret."""
    where, *path = problem["loc"]
    if where == "body" and not path and problem["type"] != "value_error":
        return InvalidRequestError(
            "body: send a JSON object, with the header Content-Type: application/json."
        )
    field = ".".join(str(part) for part in path if part != "[key]") or where
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    reason = message[:1].lower() + message[1:]
    return InvalidRequestError(f"{field[:_MAX_FIELD_CHARACTERS]}: {reason}.")
