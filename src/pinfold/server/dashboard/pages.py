"""These routes serve the files in `static`, which are the same for everyone and need no token."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def is_dashboard(path: str) -> bool:
    return path in ("/", "/ui") or path.startswith("/ui/")


def dashboard_routes() -> list[Route]:
    # The files are read now: an upgrade replaces them before the server that goes with them starts.
    files = {
        path.relative_to(_STATIC).as_posix(): (content, hashlib.sha256(content).hexdigest()[:32])
        for path in _STATIC.rglob("*.*")
        if path.suffix in _TYPES and (content := path.read_bytes())
    }

    async def send(request: Request) -> Response:
        name = request.path_params["name"] or "index.html"
        if name not in files:
            return PlainTextResponse("There is no such page. The dashboard is at /ui/.", 404)
        content, digest = files[name]
        headers = _HEADERS | {"ETag": f'"{digest}"'}
        if digest in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[Path(name).suffix])

    async def point(request: Request) -> Response:
        return RedirectResponse("/ui/")

    return [Route("/ui/{name:path}", send), Route("/ui", point), Route("/", point)]
