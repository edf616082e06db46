"""Reads the plugin's config.json."""

import difflib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from programs import FailureError

_KINDS: dict[str, Any] = {"agent": str, "options": list, "pinfold": str}


def load_config() -> dict[str, Any]:
    path = Path(os.environ["HERDR_PLUGIN_CONFIG_DIR"], "config.json")
    try:
        config = json.loads(path.read_text("utf-8-sig")) if path.exists() else {}
    except ValueError as error:
        raise FailureError("config", f"{path} is not JSON in UTF-8: {error}") from None
    if not isinstance(config, dict):
        raise FailureError("config", f"{path} must hold an object.")
    for key, value in config.items():
        if key not in _KINDS:
            [nearest] = difflib.get_close_matches(key, _KINDS, n=1, cutoff=0)
            raise FailureError("config", f"{path} has no key {key!r}. The nearest is {nearest!r}.")
        if not isinstance(value, _KINDS[key]) or not all(isinstance(x, str) for x in value):
            wanted = "text" if _KINDS[key] is str else "a list of texts"
            raise FailureError("config", f"In {path}, {key} must be {wanted}.")
    program = shutil.which(os.path.expanduser(config.get("pinfold", "pinfold")))
    if not program:
        raise FailureError("not_installed", f'Install Pinfold, or set "pinfold" in {path}.')
    return {"agent": "claude", "options": [], **config, "pinfold": os.path.abspath(program)}
