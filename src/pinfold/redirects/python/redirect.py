"""Points Vercel's Python client at PINFOLD_URL. It runs in the user's Python, without Pinfold."""

import base64
import inspect
import json
import os
import runpy
import sys
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

_INTERNAL = "vercel.sandbox._internal"
_GUARD = runpy.run_path(os.path.join(os.path.dirname(__file__), "guard.py"))


def guard() -> None:
    _GUARD["guard_sockets"]()
    if hpack := sys.modules.get("hpack"):
        apply(hpack)


def apply(module: ModuleType) -> None:
    if module.__name__ == "vercel.sandbox":
        _redirect(module)
        _probe_without_tls()
    elif module.__name__ == "hpack":
        _GUARD["guard_http2"](module)
    else:
        _ignore_placeholder(module)


def _redirect(package: Any) -> None:
    """Patch the one class that sends requests, so the server and the token change together."""
    client: Any = getattr(sys.modules.get(f"{_INTERNAL}.api_client"), "SandboxApiClient", object)
    construct = client.__init__
    default = getattr(getattr(package, "SandboxServiceOptions", object)(), "base_url", "")
    parameters = inspect.signature(construct).parameters.keys()
    if not (default and {"base_url", "credentials_factory"} <= parameters):
        raise ImportError(
            "Pinfold cannot redirect this version of vercel.sandbox, which would use Vercel. "
            "Install vercel-sandbox 0.10, or use a shell where `pinfold env` has not run."
        )

    def redirected(self: Any, *, base_url: str, credentials_factory: Any, **others: Any) -> None:
        host = urlsplit(base_url).hostname or ""
        if host == urlsplit(default).hostname or _GUARD["is_vercel"](host):
            base_url, token = os.environ.get("PINFOLD_URL", ""), os.environ.get("PINFOLD_TOKEN", "")
            if not (base_url and token):
                raise package.SandboxCredentialsError(
                    'PINFOLD_URL or PINFOLD_TOKEN is unset. Run: eval "$(pinfold env)"'
                )
            credentials_factory = _credentials(package, credentials_factory, token)
        else:
            _GUARD["chosen_hosts"].add(host)
        construct(self, base_url=base_url, credentials_factory=credentials_factory, **others)

    client.__init__ = redirected


def _credentials(package: Any, own: Any, ambient: str) -> Any:
    async def resolve() -> Any:
        try:
            given = (await own()).token
        except package.SandboxCredentialsError:
            given = ""
        # A Pinfold token of the program's own may have a narrower scope, so it is not replaced.
        token = given if _is_pinfolds(given) else ambient
        # A call with a blank project acts on the token's project.
        return package.SandboxCredentials(token=token, team_id="pinfold", project_id="")

    return resolve


def _is_pinfolds(token: str) -> bool:
    try:
        return "pinfold" in json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    except (IndexError, TypeError, ValueError):
        return token.startswith("pinfold_")


def _probe_without_tls() -> None:
    """Keep the client from trying https for a second before it opens a plain HTTP terminal."""
    terminals: Any = sys.modules.get(f"{_INTERNAL}.interactive_session")
    if secure := getattr(terminals, "health_url", None):
        terminals.health_url = lambda url: (
            f"http://{urlsplit(url).netloc}/health" if url.startswith("ws:") else secure(url)
        )


def _ignore_placeholder(credentials: Any) -> None:
    """Hide the placeholder from other Vercel services, which would prefer it to VERCEL_TOKEN."""
    if find := getattr(credentials, "get_vercel_oidc_token_from_context", None):
        credentials.get_vercel_oidc_token_from_context = lambda: (
            None if ".pinfold-placeholder" in (token := find()) else token
        )
