"""The plugin's config.json, and which pane of Herdr's shows which of Pinfold's."""

import contextlib
import difflib
import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

from programs import FailureError

_KINDS = {"agent": str, "options": list, "pinfold": str}


def load_config():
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


class Bindings:
    """Only a hint: Pinfold knows the panes. Each is a symlink to a name, so no lock is needed."""

    def __init__(self):
        self._directory = Path(os.environ["HERDR_PLUGIN_STATE_DIR"], "bindings-v1")
        self._directory.mkdir(parents=True, exist_ok=True)

    def get(self, pane_id):
        with contextlib.suppress(FileNotFoundError):
            return os.readlink(self._path(pane_id))
        return None

    def bind(self, pane_id, name):
        self.drop(pane_id)
        os.symlink(name, self._path(pane_id))

    def move(self, old_id, new_id):
        with contextlib.suppress(FileNotFoundError):
            os.replace(self._path(old_id), self._path(new_id))

    def drop(self, pane_id):
        self._path(pane_id).unlink(missing_ok=True)

    def _path(self, pane_id):
        return self._directory / f"pane-{quote(str(pane_id), safe='')}"
