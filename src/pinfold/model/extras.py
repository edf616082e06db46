"""Tells someone how to add an optional extra to the Pinfold that they have."""

import json
import os
import shlex
import subprocess
import sys
from importlib.metadata import Distribution, distribution
from urllib.parse import urlsplit
from urllib.request import url2pathname


def how_to_install(extra: str) -> str:
    """Return a sentence that ends in the command which installs the extra.

    The command never has the package's name alone: Pinfold is on no index, so a pip that does not
    have it already would fetch a stranger's package.
    """
    installed = distribution("pinfold")
    if (installed.read_text("INSTALLER") or "").strip() == "uv":
        command = ["uv", "pip", "install", "--python", sys.executable]
    else:
        command = [sys.executable, "-m", "pip", "install"]
    quoted = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    if source := _as_before(installed, extra):
        return f"Add the extra `{extra}`: {quoted([*command, *source])}"
    return f"Add the extra `{extra}`. In a clone of Pinfold: {quoted([*command, f'.[{extra}]'])}"


def _as_before(installed: Distribution, extra: str) -> list[str] | None:
    """Return pip's arguments for the source that Pinfold was installed from, if it is still there.

    Installers record no password in that URL.
    """
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if not (url := origin.get("url")):
        return None
    parts = urlsplit(url)
    path = url2pathname(parts.path)
    if parts.scheme == "file" and not os.path.exists(path):
        return None
    if origin.get("dir_info", {}).get("editable"):
        return ["--editable", f"{path}[{extra}]"]
    if checkout := origin.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # Older pips insist on a host here.
        url = f"{checkout['vcs']}+{url}@{checkout['commit_id']}"
    return [f"pinfold[{extra}] @ {url}"]
