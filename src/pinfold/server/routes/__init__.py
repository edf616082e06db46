"""The routes, one file for each kind of thing."""

from typing import Any

from starlette.responses import Response

SANDBOXES = "/v2/sandboxes"
SESSION = "/v2/sandboxes/sessions/{session_id}"
DRIVES = "/v1/drives"
OLDER_DRIVES = "/v2/sandboxes/drives"
"""Where Vercel's clients other than `@vercel/drives` look for drives."""
EXTRAS = "/pinfold/v1"
SESSION_EXTRAS = "/pinfold/v1/sessions/{session_id}"
BYTES = "application/octet-stream"
TAR = "application/x-tar"


def binary_body(*media_types: str) -> dict[str, Any]:
    """Tells OpenAPI of a body that the route streams itself."""
    return {"openapi_extra": {"requestBody": {"required": True, "content": _binary(media_types)}}}


def binary_response(*media_types: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": _binary(media_types)}}}


def _binary(media_types: tuple[str, ...]) -> dict[str, Any]:
    return {each: {"schema": {"type": "string", "format": "binary"}} for each in media_types}
