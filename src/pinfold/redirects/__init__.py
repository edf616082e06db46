"""The environment in which Vercel's Sandbox clients call Pinfold instead.

Those clients have no setting for their server. So every Node program loads `node/preload.cjs`, and
every Python `python/sitecustomize.py`: other people's runtimes, which have nothing of ours.
"""

import base64
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

_HERE = Path(__file__).absolute().parent
# Any installation's, so that a later `pinfold env` replaces what an earlier one added.
_PRELOAD_OPTION = re.compile(r' ?--require "(?:[^"\\]|\\.)*/redirects/node/preload\.cjs"')
_SITE_DIRECTORY = ("pinfold", "redirects", "python")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")


def client_variables(current: Mapping[str, str]) -> dict[str, str]:
    """What to set on top of `current`, whose own options, paths and tokens stay."""
    variables = {
        "NODE_OPTIONS": _node_options(current.get("NODE_OPTIONS", "")),
        "PYTHONPATH": _python_path(current.get("PYTHONPATH", "")),
    }
    # VERCEL_TOKEN stays unset: no client needs it, and it would override `vercel login`.
    unless_set = {
        "VERCEL_OIDC_TOKEN": _placeholder(),
        "VERCEL_SANDBOX_TELEMETRY_DISABLED": "1",
        "SANDBOX_SKIP_VERSION_CHECK": "1",
    }
    return variables | {name: value for name, value in unless_set.items() if not current.get(name)}


def proxy_exemption(current: Mapping[str, str], host: str) -> dict[str, str]:
    """Keeps calls to `host`, and their token, away from the proxy that `current` may name."""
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
    # First, because the user's own preloads may keep hold of `fetch`.
    return f'--require "{path}" {_PRELOAD_OPTION.sub("", current).strip()}'.strip()


def _python_path(current: str) -> str:
    entries = current.split(os.pathsep) if current else []
    others = [entry for entry in entries if Path(entry).parts[-3:] != _SITE_DIRECTORY]
    return os.pathsep.join([str(_HERE / "python"), *others])


def _placeholder() -> str:
    """A JWT that the clients can read and no server accepts."""
    parts = json.loads((_HERE / "placeholder.json").read_bytes())
    encoded = (json.dumps(parts[name], separators=(",", ":")) for name in ("header", "claims"))
    head = (base64.urlsafe_b64encode(text.encode()).decode().rstrip("=") for text in encoded)
    return ".".join([*head, parts["signature"]])
