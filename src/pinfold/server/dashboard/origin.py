"""Keeps other origins from using a login.

The first defence is that there is no cookie: a login lies in the storage of the dashboard's own
origin, and only its script attaches it. A cookie would also go to every other port of the host,
where a forwarded port may show a sandbox's page. This check is the second.
"""

from starlette.datastructures import Headers
from starlette.types import Scope

from pinfold.model.errors import ForbiddenError


def require_own_origin(scope: Scope) -> None:
    headers = Headers(scope=scope)
    host, origin = headers.get("host", ""), headers.get("origin")
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        raise ForbiddenError(
            "Origin: a login works only from the dashboard's own page. A proxy in front of the "
            "server must pass the Host header on unchanged, with its port."
        )
