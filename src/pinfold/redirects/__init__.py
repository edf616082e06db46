"""This package builds the environment in which Vercel's Sandbox clients call Pinfold instead.

Those clients have no setting for their server. So every Node, Bun and Deno program loads
`node/preload.cjs`, and every Python `python/sitecustomize.py`. Neither can import Pinfold. Each
redirects the calls that it knows, and blocks the clients' other calls at the socket.
"""

import base64
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

_HERE = Path(__file__).absolute().parent
# These match any installation's options, so that `pinfold env` replaces what an earlier one added.
_PRELOAD_OPTION = re.compile(r' ?--require "(?:[^"\\]|\\.)*/redirects/node/preload\.cjs"')
_BUN_OPTION = re.compile(r" ?--preload=\S*/redirects/node/preload\.cjs")
_SITE_DIRECTORY = ("pinfold", "redirects", "python")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def client_variables(current: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set on top of `current`, keeping its options and tokens."""
    variables = {
        "NODE_OPTIONS": _node_options(current.get("NODE_OPTIONS", "")),
        "BUN_OPTIONS": _bun_options(current.get("BUN_OPTIONS", "")),
        "PYTHONPATH": _python_path(current.get("PYTHONPATH", "")),
    }
    # VERCEL_TOKEN stays unset: no client needs it, and it would override `vercel login`.
    token = current.get("VERCEL_OIDC_TOKEN")
    if not token or ".pinfold-placeholder" in token:
        variables["VERCEL_OIDC_TOKEN"] = _placeholder()
    unless_set = ("VERCEL_SANDBOX_TELEMETRY_DISABLED", "SANDBOX_SKIP_VERSION_CHECK")
    return variables | {name: "1" for name in unless_set if not current.get(name)}


def proxy_exemption(current: Mapping[str, str], host: str) -> dict[str, str]:
    """Return the variables that keep calls to `host`, and their token, away from any proxy."""
    if not any(value for name, value in current.items() if name.lower() in _PROXIES):
        return {}
    # Programs differ in which spelling they prefer.
    listed = {name: current[name] for name in ("no_proxy", "NO_PROXY") if current.get(name)}
    return {
        name: f"{hosts},{host}".lstrip(",")
        for name, hosts in (listed or {"NO_PROXY": ""}).items()
        if not {"*", host} & {each.strip() for each in hosts.split(",")}
    }


def _node_options(current: str) -> str:
    path = re.sub(r'["\\]', r"\\\g<0>", (_HERE / "node/preload.cjs").as_posix())
    # Ours goes first, because the user's preloads may save a reference to the unpatched `fetch`.
    return f'--require "{path}" {_PRELOAD_OPTION.sub("", current).strip()}'.strip()


def _bun_options(current: str) -> str:
    path, others = (_HERE / "node/preload.cjs").as_posix(), _BUN_OPTION.sub("", current).strip()
    # Bun has no quoting here, and would not start with half a path.
    return others if re.search(r"[\s'\"\\]", path) else f"--preload={path} {others}".strip()


def _python_path(current: str) -> str:
    entries = current.split(os.pathsep) if current else []
    others = [entry for entry in entries if Path(entry).parts[-3:] != _SITE_DIRECTORY]
    return os.pathsep.join([str(_HERE / "python"), *others])


def _placeholder() -> str:
    """Make a JWT that the clients can read, but cannot send without the redirect.

    It ends in a character that no HTTP library puts in a header.
    """
    parts = json.loads((_HERE / "placeholder.json").read_bytes())
    encoded = (json.dumps(parts[name], separators=(",", ":")) for name in ("header", "claims"))
    head = (base64.urlsafe_b64encode(text.encode()).decode().rstrip("=") for text in encoded)
    return ".".join([*head, parts["signature"] + parts["unsendable"]])
