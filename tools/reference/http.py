"""The HTTP reference is made from the server's OpenAPI document."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

from pinfold.server.app import create_app
from tools.reference.markdown import prose, table

_ROUTES = """\
[Calling the API](protocol.md) has what all routes share: tokens, errors, paging and streams. A
running server gives the same information at `GET /openapi.json`."""
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "more than {}",
    "maximum": "at most {}",
    "maxLength": "up to {} characters",
    "maxItems": "up to {} items",
    "maxProperties": "up to {} entries",
}


@cache
def _document() -> Any:
    return create_app(plane=None, preview_url=str).openapi()  # type: ignore[arg-type]


def routes() -> Iterator[str]:
    yield "# HTTP routes"
    yield _ROUTES
    by_resource = defaultdict(list)
    for path, operations in _document()["paths"].items():
        for method, operation in operations.items():
            resource = operation["tags"][0]
            by_resource[resource].append((f"{method.upper()} {path}", operation))
    for path, operation in _document()["x-websockets"].items():
        by_resource[operation["tags"][0]].append((f"WebSocket {path}", operation))
    for resource, operations in sorted(by_resource.items()):
        yield f"## {resource[0].upper()}{resource[1:]}"
        for route, operation in operations:
            yield f"### `{route}`"
            yield from _operation(operation)


def objects() -> Iterator[str]:
    yield "# HTTP objects"
    yield "These are the bodies and the answers of [the routes](http.md)."
    for name, schema in sorted(_document()["components"]["schemas"].items()):
        yield f"## {name}"
        yield prose(schema.get("description"))
        required = schema.get("required", ())
        rows = [_row(k, v, k in required) for k, v in schema.get("properties", {}).items()]
        yield table(("Field", "Type", "Meaning"), rows) or f"It is {_shape(schema)}."


def _operation(operation: Any) -> Iterator[str]:
    yield prose(operation.get("description"))
    facts = []
    if scope := operation.get("x-scope"):
        read_only = ", even a read-only one" if operation.get("x-read-only") else ""
        facts.append(f"Token: {scope} or wider{read_only}.")
    if action := operation.get("x-audit-action"):
        facts.append(f"Audit action: `{action}`.")
    facts += _content("Body", operation.get("requestBody", {}))
    for status, response in operation.get("responses", {}).items():
        facts += _content(f"Answer {status}", response) if status != "default" else []
    yield "\n".join(f"- {fact}" for fact in facts)
    rows = [
        _row(each["name"], {**each["schema"], **each}, each["required"])
        for each in operation.get("parameters", ())
        if each["in"] != "path"
    ]
    yield table(("Query or header", "Type", "Meaning"), rows)


def _content(label: str, message: Any) -> list[str]:
    forms = [
        _shape(each.get("schema", {})) if media == "application/json" else f"`{media}`"
        for media, each in message.get("content", {}).items()
    ]
    return [f"{label}: {' or '.join(forms)}."] if forms else []


def _row(name: str, schema: Any, required: bool) -> tuple[str, str, str]:
    shape = _shape(schema)
    if schema.get("default") is not None:
        shape += f"; `{json.dumps(schema['default'])}` by default"
    return f"`{name}`", shape + ", required" * required, prose(schema.get("description"))


def _shape(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "anything"
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](http-objects.md#{name.lower()})"
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(_shape(each) for each in options if each.get("type") != "null")
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return " or ".join(f"`{json.dumps(each)}`" for each in values)
    kind = str(schema.get("type", "anything"))
    if inner := schema.get("items") or schema.get("additionalProperties"):
        kind += f" of {_shape(inner)}"
    bounds = [text.format(f"{schema[k]:,.12g}") for k, text in _BOUNDS.items() if k in schema]
    return f"{kind} ({', '.join(bounds)})" if bounds else kind
